"""Calls that are the same as others, which can be deferred or have a kernel."""

from typing import Any

import torch
from torch import Tensor

from nonlin.activations import rectifiers
from nonlin.models import thresholds
from nonlin.models.deferred import computed
from nonlin.ops import uses_kernel


def type_as(mode: Any, input: Tensor, other: Tensor) -> Tensor | None:
    """Of `other` it needs only the dtype."""
    return mode.defer(Tensor.to, (input, other.dtype), {}) if input.device == other.device else None


def var_mean(mode: Any, input: Tensor, dim: Any = None, *args: Any, **kwargs: Any) -> Any:
    if (variance := mode.defer(torch.var, (input, dim, *args), kwargs)) is None:
        return None
    return variance, mode.defer(torch.mean, (input, dim, True), {})


def prelu(mode: Any, input: Tensor, weight: Tensor) -> Tensor | None:
    is_large = input.numel() >= thresholds.on(input.is_cpu, thresholds.DEFERRED)
    if not is_large or not uses_kernel(computed(input), weight) or weight.dtype != input.dtype:
        return None
    if weight.numel() != 1 and weight.shape != input.shape[1:2]:
        return None
    mode.note([], lambda: "prelu", "a faster kernel")
    return mode.run(rectifiers.prelu, (input, weight), {}, is_kernel=True)
