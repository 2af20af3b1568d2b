"""A formula whose inputs are parts of one tensor, and whose gradient is written as one tensor."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nonlin.formula import Formula
from nonlin.kernels.launcher import launch
from nonlin.ops.elementwise import gradients, pointwise
from nonlin.ops.guard import direct_apply, records, uses_kernel
from nonlin.ops.observing import OBSERVERS, is_observed, show
from nonlin.ops.saving import restored, save

# Gives the views of a packed tensor that are the formula's inputs, in order.
Cut = Callable[[Tensor], Sequence[Tensor]]


def pointwise_packed(formula: Formula, packed: Tensor, cut: Cut, *parameters: Any) -> Tensor:
    """Left to autograd, each part's gradient would be padded with zeros and the results added."""
    if OBSERVERS and is_observed():
        run = partial(pointwise_packed, formula, packed, cut, *parameters)
        return show(formula, _in_order(formula, cut(packed), parameters), False, run)
    if (
        all(type(each) is float for each in parameters)
        and uses_kernel(packed)
        and records([packed])
    ):
        return _apply(formula, cut, packed, *parameters)
    return pointwise(formula, *_in_order(formula, cut(packed), parameters))


def _in_order(formula: Formula, parts: Sequence[Tensor], parameters: Sequence[Any]) -> list[Any]:
    sources = {"input": iter(parts), "parameter": iter(parameters)}
    return [next(sources[variable.op]) for variable in formula.variables]


def _repeat(recipe: tuple[Formula, Cut], values: Sequence[Any]) -> Tensor:
    formula, cut = recipe
    return launch(formula, _in_order(formula, cut(values[0]), values[1:]))[0]


class _Packed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, formula: Formula, cut: Cut, *values: Any) -> Tensor:
        ctx.formula, ctx.repeat = (formula, cut), _repeat
        result = _repeat(ctx.formula, values)
        save(ctx, values, "input", result)
        return result

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        formula, cut = ctx.formula
        packed, *parameters = restored(ctx, None)
        values = _in_order(formula, cut(packed), parameters)
        wanted = tuple(variable.op == "input" for variable in formula.variables)
        if not torch.is_grad_enabled() and uses_kernel(packed, incoming):
            whole = torch.empty_like(packed)
            launch(formula.gradient(wanted), (*values, incoming), out=cut(whole))
        else:
            parts = [
                each for each in gradients(formula, values, wanted, incoming) if each is not None
            ]
            whole = parts[0].new_zeros(packed.shape)
            for index, part in enumerate(parts):
                cut(whole)[index].copy_(part)
        return None, None, whole, *[None] * len(parameters)


_apply = direct_apply(_Packed)
