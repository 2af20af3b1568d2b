"""Applying a pointwise formula: by its kernel where one may run, and otherwise through torch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd.graph import increment_version

from nonlin.formula import Formula
from nonlin.kernels.launcher import launch
from nonlin.ops import torch_route
from nonlin.ops.guard import is_surely_writable, uses_kernel


def pointwise(formula: Formula, *values: Any, inplace: bool = False) -> Tensor:
    """The formula of tensors and floats, one for each variable. `inplace` overwrites the first."""
    if inplace:
        return _in_place(formula, *values)
    if not uses_kernel(*values):
        return torch_route.apply(formula.key, values)
    if records(values):
        return _Fused.apply(formula, *values)
    return launch(formula, values)[0]


def records(values: Sequence[Any]) -> bool:
    """Whether autograd has to record an operation on these tensors and floats."""
    if is_grad_enabled():
        for value in values:
            if type(value) is not float and value.requires_grad:
                return True
    return False


def _in_place(formula: Formula, x: Tensor, *others: Any) -> Tensor:
    if not (uses_kernel(x, *others) and is_surely_writable(x) and _leave_alone(x, others)):
        # copy_ refuses what torch refuses, with torch's message and before it writes.
        return x.copy_(pointwise(formula, x.clone(), *others))
    if records((x, *others)):
        needs_input = formula.backward_reads == "input" or _any_tensor(others)
        return _FusedInPlace.apply(x, formula, x.clone() if needs_input else x, *others)
    launch(formula, (x, *others), out=(x,))
    increment_version(x)
    return x


def _leave_alone(x: Tensor, others: Sequence[Any]) -> bool:
    """Whether writing x changes none of the others, and they add no history that x lacks."""
    return all(
        type(other) is float
        or (
            other.untyped_storage() is not x.untyped_storage()
            and (x.requires_grad or not records([other]))
        )
        for other in others
    )


def _any_tensor(values: Sequence[Any]) -> bool:
    return any(type(value) is not float for value in values)


def _save(ctx: Any, formula: Formula, values: Sequence[Any], result: Tensor) -> None:
    ctx.formula, ctx.values = formula, values[1:]
    if ctx.values and _any_tensor(ctx.values):
        ctx.values = [value if type(value) is float else None for value in values[1:]]
        ctx.save_for_backward(*[value for value in values if type(value) is not float])
    elif formula.backward_reads != "nothing":
        ctx.save_for_backward(result if formula.backward_reads == "output" else values[0])


def _gradients(ctx: Any, wanted: tuple[bool, ...], incoming: Tensor) -> list[Tensor | None]:
    # Where the input is not read, the incoming gradient stands in for its shape and dtype.
    saved = iter(ctx.saved_tensors)
    values = [next(saved, incoming), *[next(saved) if v is None else v for v in ctx.values]]
    return gradients(ctx.formula, values, wanted, incoming)


def gradients(
    formula: Formula, values: Sequence[Any], wanted: tuple[bool, ...], incoming: Tensor
) -> list[Tensor | None]:
    """The gradient of each wanted value, and None for the others."""
    if is_grad_enabled() or not uses_kernel(*values, incoming):
        return torch_route.gradients(formula.key, values, wanted, incoming, incoming.dtype)
    found = iter(launch(formula.gradient(wanted), (*values, incoming)))
    return [next(found) if is_wanted else None for is_wanted in wanted]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, formula: Formula, *values: Any) -> Tensor:
        (result,) = launch(formula, values)
        _save(ctx, formula, values, result)
        return result

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx, ctx.needs_input_grad[1:], incoming)


class _FusedInPlace(torch.autograd.Function):
    """Overwrites `target`. The first value is a copy of it, if backward needs one."""

    @staticmethod
    def forward(ctx: Any, target: Tensor, formula: Formula, *values: Any) -> Tensor:
        launch(formula, values, out=(target,))
        ctx.mark_dirty(target)
        _save(ctx, formula, values, target)
        return target

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        first, *others = _gradients(ctx, ctx.needs_input_grad[2:], incoming)
        return first, None, None, *others
