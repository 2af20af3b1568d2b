"""Each channel's mean and biased variance, from BatchNorm's own kernel, with their gradient."""

from typing import Any

import torch
from torch import Tensor

from nonlin.formula import Formula
from nonlin.formula.formula import X
from nonlin.formula.graph import Node
from nonlin.ops.elementwise import pointwise
from nonlin.ops.guard import direct_apply

_MEAN, _SCALE, _SHIFT = (Node("parameter", value=name) for name in ("mean", "scale", "shift"))
AFFINE = Formula([X, _MEAN, _SCALE, _SHIFT], [(X - _MEAN) * _SCALE + _SHIFT])


def channel_moments(
    x: Tensor, running_mean: Tensor | None, running_var: Tensor | None, momentum: float
) -> tuple[Tensor, Tensor]:
    """The moments over the whole batch. Updates the running statistics as BatchNorm does."""
    return _record(x, lambda: torch.batch_norm_update_stats(x, running_mean, running_var, momentum))


def instance_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The moments of each sample."""

    def compute() -> tuple[Tensor, ...]:
        pairs = [torch.batch_norm_update_stats(each, None, None, 0.0) for each in x.split(1)]
        return tuple(map(torch.stack, zip(*pairs, strict=True)))

    return _record(x, compute)


class NonlinMoments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, compute: Any) -> tuple[Tensor, Tensor]:
        mean, variance = compute()
        ctx.save_for_backward(x, mean)
        return mean, variance

    @staticmethod
    def backward(ctx: Any, grad_mean: Tensor, grad_variance: Tensor) -> tuple[Tensor, None]:
        x, mean = ctx.saved_tensors
        count = x.numel() // mean.numel()
        values = mean, grad_variance * (2 / count), grad_mean / count
        return pointwise(AFFINE, x, *[e.view(*e.shape, *[1] * (x.ndim - 2)) for e in values]), None


_record: Any = direct_apply(NonlinMoments)
