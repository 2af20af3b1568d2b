"""The projections into a pattern's entries and out of them, with their gradients.

Where a kernel may not run in backward, as for a second derivative, the entries are spread into a
dense matrix and torch multiplies.
"""

from typing import Any

import torch
from torch import Tensor

from nonlin.kernels import sparse as kernels
from nonlin.kernels.sparse import Pattern
from nonlin.ops.guard import direct_apply, uses_kernel


def are_served(*tensors: Tensor) -> bool:
    """Whether the sparse kernels may read these tensors now, and would give torch's dtype."""
    if not uses_kernel(*tensors) or torch.is_autocast_enabled("cpu"):
        return False
    return all(tensor.dtype is torch.float32 and tensor.is_cpu for tensor in tensors)


class _ToEntries(torch.autograd.Function):
    """linear(rows, weight, bias) at the entries. They may be `known` from the dense product."""

    @staticmethod
    def forward(
        ctx: Any,
        pattern: Pattern,
        known: list[Tensor] | None,
        rows: Tensor,
        weight: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        _save(ctx, pattern, rows, weight, ctx.needs_input_grad[2:4])
        if known:
            return known[0]
        values = kernels.at_entries(pattern, rows, weight)
        return values if bias is None else values.add_(bias.index_select(0, _units(pattern)))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        pattern, rows, weight, is_sparse = _restored(ctx, grad_output)
        of_rows = of_weight = of_bias = None
        dense: Any = None if is_sparse else _spread(pattern, grad_output)
        if weight is not None:
            of_rows = (
                kernels.per_token(pattern, grad_output, weight) if is_sparse else dense @ weight
            )
        if rows is not None:
            of_weight = (
                kernels.per_unit(pattern, grad_output, rows) if is_sparse else dense.T @ rows
            )
        if ctx.needs_input_grad[4]:
            of_bias = _sum_by_unit(pattern, grad_output) if is_sparse else dense.sum(0)
        return None, None, of_rows, of_weight, of_bias


class _FromEntries(torch.autograd.Function):
    """linear(hidden, weight, bias), where `hidden` is zero but for the entries."""

    @staticmethod
    def forward(
        ctx: Any, pattern: Pattern, values: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        _save(ctx, pattern, values, weight, ctx.needs_input_grad[1:3])
        return kernels.per_token(pattern, values, weight.T, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        pattern, values, weight, is_sparse = _restored(ctx, grad_output)
        of_values = of_weight = None
        if is_sparse:
            grad_output = grad_output.contiguous()
        if weight is not None and is_sparse:
            of_values = kernels.at_entries(pattern, grad_output, weight.T)
        elif weight is not None:
            of_values = _picked(pattern, grad_output @ weight)
        if values is not None and is_sparse:
            of_weight = kernels.per_unit(pattern, values, grad_output, transposed=True).T
        elif values is not None:
            of_weight = grad_output.T @ _spread(pattern, values)
        return None, of_values, of_weight, grad_output.sum(0) if ctx.needs_input_grad[3] else None


to_entries, from_entries = direct_apply(_ToEntries), direct_apply(_FromEntries)


def _save(
    ctx: Any, pattern: Pattern, a: Tensor, b: Tensor, needs_input_grad: tuple[bool, bool]
) -> None:
    """Keep the pattern, and each factor if the other one's gradient is needed."""
    ctx.sizes = pattern.tokens, pattern.units, pattern.entries
    factors = a if needs_input_grad[1] else None, b if needs_input_grad[0] else None
    ctx.save_for_backward(pattern.starts, pattern.positions, *factors)


def _restored(ctx: Any, grad_output: Tensor) -> tuple[Pattern, Tensor | None, Tensor | None, bool]:
    """What was kept, and whether kernels may work on it."""
    starts, positions, a, b = ctx.saved_tensors
    factors = [each for each in (a, b) if each is not None]
    is_sparse = not torch.is_grad_enabled() and are_served(grad_output, *factors)
    return Pattern._make([*ctx.sizes, starts, positions]), a, b, is_sparse


def _units(pattern: Pattern) -> Tensor:
    return pattern.positions % pattern.units


def _sum_by_unit(pattern: Pattern, values: Tensor) -> Tensor:
    """In float64, since one unit may be active for every token. It runs on one thread."""
    units, terms = _units(pattern)[: pattern.entries], values[: pattern.entries].double()
    return torch.bincount(units, terms, minlength=pattern.units).float()


def _spread(pattern: Pattern, values: Tensor) -> Tensor:
    places, zeros = pattern.positions[: pattern.entries].long(), values.new_zeros(())
    flat = zeros.expand(pattern.tokens * pattern.units).scatter(0, places, values[: len(places)])
    return flat.view(pattern.tokens, pattern.units)


def _picked(pattern: Pattern, matrix: Tensor) -> Tensor:
    values = matrix.reshape(-1).index_select(0, pattern.positions[: pattern.entries])
    return torch.nn.functional.pad(values, (0, len(pattern.positions) - pattern.entries))
