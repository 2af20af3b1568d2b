"""Applying a pointwise formula: by its kernel where one may run, and otherwise through torch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd.graph import increment_version

from nonlin.formula import Formula
from nonlin.kernels.launcher import launch
from nonlin.ops import noise, torch_route
from nonlin.ops.guard import is_surely_writable, records, uses_kernel
from nonlin.ops.saving import restored, save


def pointwise(formula: Formula, *values: Any, inplace: bool = False) -> Tensor:
    """The formula of tensors and floats, one for each variable. `inplace` overwrites the first."""
    if inplace:
        return _in_place(formula, *values)
    if not uses_kernel(*values):
        return torch_route.apply(formula.key, values)
    if records(values):
        return _Fused.apply(formula, *values)
    return launch(formula, values)[0]


def gradients(
    formula: Formula, values: Sequence[Any], wanted: tuple[bool, ...], incoming: Tensor
) -> list[Tensor | None]:
    """The gradient of each wanted value, and None for the others."""
    if not is_grad_enabled() and uses_kernel(*values, incoming):
        found = iter(launch(formula.gradient(wanted), (*values, incoming)))
        return [next(found) if is_wanted else None for is_wanted in wanted]
    if formula.noise is not None:
        formula, values = noise.as_input(formula, values, incoming)
    return torch_route.gradients(formula.key, values, wanted, incoming, incoming.dtype)


def _in_place(formula: Formula, x: Tensor, *others: Any) -> Tensor:
    if not (uses_kernel(x, *others) and is_surely_writable(x) and _leave_alone(x, others)):
        # copy_ refuses what torch refuses, with torch's message and before it writes.
        return x.copy_(pointwise(formula, x.clone(), *others))
    if records((x,)):
        needs_input = formula.backward_reads == "input" or records(others)
        return _FusedInPlace.apply(x, formula, x.clone() if needs_input else x, *others)
    launch(formula, (x, *others), out=(x,))
    increment_version(x)
    return x


def _leave_alone(x: Tensor, others: Sequence[Any]) -> bool:
    """Whether writing x changes none of the others, and they add no history that x lacks."""
    storages = [other.untyped_storage() for other in others if type(other) is not float]
    return x.untyped_storage() not in storages and (x.requires_grad or not records(others))


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, formula: Formula, *values: Any) -> Tensor:
        (result,) = launch(formula, values)
        _save(ctx, formula, values, ctx.needs_input_grad[1:], result)
        ctx.repeat = _repeat
        return result

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[1:]
        return None, *gradients(ctx.formula, restored(ctx, incoming), wanted, incoming)


class _FusedInPlace(torch.autograd.Function):
    """Overwrites `target`. The first value is a copy of it, if backward needs one."""

    @staticmethod
    def forward(ctx: Any, target: Tensor, formula: Formula, *values: Any) -> Tensor:
        launch(formula, values, out=(target,))
        ctx.mark_dirty(target)
        _save(ctx, formula, values, ctx.needs_input_grad[2:], target)
        return target

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[2:]
        first, *others = gradients(ctx.formula, restored(ctx, incoming), wanted, incoming)
        return first, None, None, *others


def _save(
    ctx: Any, formula: Formula, values: Sequence[Any], wanted: tuple[bool, ...], result: Tensor
) -> None:
    x, reads = values[0], formula.backward_reads
    if reads == "nothing" and (
        True in wanted[1:] or (x.shape, x.dtype) != (result.shape, result.dtype)
    ):
        reads = "input"
    ctx.formula = formula
    save(ctx, values, reads, result)


def _repeat(formula: Formula, values: Sequence[Any]) -> Tensor:
    return launch(formula, values)[0]
