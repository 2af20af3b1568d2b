"""Applying a pointwise formula: by its kernel where one may run, and otherwise through torch."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd.graph import increment_version

from nonlin.formula import Formula
from nonlin.kernels.launcher import Plan, launch
from nonlin.ops import noise, torch_route
from nonlin.ops.guard import direct_apply, is_surely_writable, records, version
from nonlin.ops.observing import OBSERVERS, is_observed, show
from nonlin.ops.routing import kernel_for
from nonlin.ops.saving import in_places, require_memory, restored, save


def pointwise(formula: Formula, *values: Any, inplace: bool = False) -> Tensor:
    """The formula of tensors and floats, one for each variable. `inplace` overwrites the first."""
    if OBSERVERS and is_observed():
        return show(formula, values, inplace, partial(pointwise, formula, *values, inplace=inplace))
    if inplace:
        return _in_place(formula, *values)
    plan = kernel_for(formula, values)
    if plan is None:
        return torch_route.apply(formula.key, values)
    if is_grad_enabled():
        for value in values:  # `records`, without the time of a call.
            if type(value) is not float and value.requires_grad:
                return _apply_fused((formula, plan), *values)
    return plan(values, ())[0]


def gradients(
    formula: Formula, values: Sequence[Any], wanted: tuple[bool, ...], incoming: Tensor
) -> Sequence[Tensor | None]:
    """The gradient of each wanted value, and None for the others."""
    operands = (*values, incoming)
    if formula.outputs == formula.variables:  # The identity.
        return [incoming]
    if not is_grad_enabled() and (plan := kernel_for(formula.gradient(wanted), operands)):
        return in_places(plan(operands, ()), wanted)
    require_memory(values, incoming)
    if formula.noise is not None:
        formula, values = noise.as_input(formula, values, incoming)
    return torch_route.gradients(formula.key, values, wanted, incoming, incoming.dtype)


def _in_place(formula: Formula, x: Tensor, *others: Any) -> Tensor:
    values = (x, *others)
    plan = kernel_for(formula, values, in_place=True)
    if plan is None or not is_surely_writable(x) or (others and not _leave_alone(x, others)):
        # Backward may need any of the values, and the others may be views of x.
        copies = [each.clone() if isinstance(each, Tensor) else each for each in others]
        # copy_ refuses what torch refuses, with torch's message and before it writes.
        return x.copy_(pointwise(formula, x.clone(), *copies))
    if x.requires_grad and is_grad_enabled():
        needs_input = formula.backward_reads == "input" or records(others)
        return _apply_in_place(x, formula, x.clone() if needs_input else x, *others)
    plan(values, (x,))
    increment_version(x)
    return x


def _leave_alone(x: Tensor, others: Sequence[Any]) -> bool:
    """Whether writing x changes none of the others, and they add no history that x lacks."""
    storages = [other.untyped_storage() for other in others if type(other) is not float]
    return x.untyped_storage() not in storages and (x.requires_grad or not records(others))


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: tuple[Formula, Plan], *values: Any) -> Tensor:
        formula, plan = work
        (result,) = plan(values, ())
        _save(ctx, formula, values, result)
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
        if target.stride() == torch.empty_like(target, device="meta").stride():  # As a repeat's.
            ctx.repeat, ctx.version_left = _repeat, version(target) + 1
        _save(ctx, formula, values, target)
        return target

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[2:]
        first, *others = gradients(ctx.formula, restored(ctx, incoming), wanted, incoming)
        return first, None, None, *others


_apply_fused, _apply_in_place = direct_apply(_Fused), direct_apply(_FusedInPlace)


def _save(ctx: Any, formula: Formula, values: Sequence[Any], result: Tensor) -> None:
    reads = formula.backward_reads
    if reads == "nothing" and not _stands_in(result, *values):
        reads = "input"
    ctx.formula = formula
    save(ctx, values, reads, result)


def _stands_in(result: Tensor, x: Tensor, *others: Any) -> bool:
    """Whether the result's gradient can take the place of an x whose own gradient ignores it."""
    has_learned = any(getattr(other, "requires_grad", False) for other in others)
    return not has_learned and (x.shape, x.dtype) == (result.shape, result.dtype)


def _repeat(formula: Formula, values: Sequence[Any]) -> Tensor:
    return launch(formula, values)[0]
