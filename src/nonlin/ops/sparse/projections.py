"""Linear layers whose output or input is sparse, with their gradients.

If backward cannot use a kernel, as for a second derivative, it scatters the entries into a dense
matrix and uses torch's matmul.
"""

from typing import Any

import torch
from torch import Tensor

from nonlin.kernels import sparse as kernels
from nonlin.kernels.sparse import Pattern
from nonlin.ops.guard import direct_apply, uses_kernel


def can_use_kernels(*tensors: Tensor) -> bool:
    """Whether the sparse kernels may read these tensors now, and would return torch's dtype."""
    if not uses_kernel(*tensors) or torch.is_autocast_enabled("cpu"):
        return False
    return all(tensor.dtype is torch.float32 and tensor.is_cpu for tensor in tensors)


class _ToEntries(torch.autograd.Function):
    """linear(rows, weight, bias) at the entries. `known` has them if a dense product has run."""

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
        pattern, rows, weight, is_sparse = _saved(ctx, grad_output)
        grad_rows = grad_weight = grad_bias = None
        dense: Any = None if is_sparse else _scatter(pattern, grad_output)
        if weight is not None:
            grad_rows = (
                kernels.per_token(pattern, grad_output, weight) if is_sparse else dense @ weight
            )
        if rows is not None:
            grad_weight = (
                kernels.per_unit(pattern, grad_output, rows) if is_sparse else dense.T @ rows
            )
        if ctx.needs_input_grad[4]:
            grad_bias = _sum_by_unit(pattern, grad_output) if is_sparse else dense.sum(0)
        return None, None, grad_rows, grad_weight, grad_bias


class _FromEntries(torch.autograd.Function):
    """linear(hidden, weight, bias), where `hidden` is zero except at the entries."""

    @staticmethod
    def forward(
        ctx: Any, pattern: Pattern, values: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        _save(ctx, pattern, values, weight, ctx.needs_input_grad[1:3])
        return kernels.per_token(pattern, values, weight.T, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        pattern, values, weight, is_sparse = _saved(ctx, grad_output)
        grad_values = grad_weight = None
        if is_sparse:
            grad_output = grad_output.contiguous()
        if weight is not None and is_sparse:
            grad_values = kernels.at_entries(pattern, grad_output, weight.T)
        elif weight is not None:
            grad_values = _gather(pattern, grad_output @ weight)
        if values is not None and is_sparse:
            grad_weight = kernels.per_unit(pattern, values, grad_output, transposed=True).T
        elif values is not None:
            grad_weight = grad_output.T @ _scatter(pattern, values)
        return (
            None,
            grad_values,
            grad_weight,
            grad_output.sum(0) if ctx.needs_input_grad[3] else None,
        )


to_entries, from_entries = direct_apply(_ToEntries), direct_apply(_FromEntries)


def _save(
    ctx: Any, pattern: Pattern, a: Tensor, b: Tensor, needs_input_grad: tuple[bool, bool]
) -> None:
    """Save the pattern, and each factor if the other one needs a gradient."""
    ctx.sizes = pattern.tokens, pattern.units, pattern.entries
    factors = a if needs_input_grad[1] else None, b if needs_input_grad[0] else None
    ctx.save_for_backward(pattern.starts, pattern.positions, *factors)


def _saved(ctx: Any, grad_output: Tensor) -> tuple[Pattern, Tensor | None, Tensor | None, bool]:
    """The saved pattern and factors, and whether backward can use the sparse kernels."""
    starts, positions, a, b = ctx.saved_tensors
    factors = [each for each in (a, b) if each is not None]
    is_sparse = not torch.is_grad_enabled() and can_use_kernels(grad_output, *factors)
    return Pattern._make([*ctx.sizes, starts, positions]), a, b, is_sparse


def _units(pattern: Pattern) -> Tensor:
    return pattern.positions % pattern.units


def _sum_by_unit(pattern: Pattern, values: Tensor) -> Tensor:
    """Sums in float64, since a unit may be active for every token. It runs on one thread."""
    units, terms = _units(pattern)[: pattern.entries], values[: pattern.entries].double()
    return torch.bincount(units, terms, minlength=pattern.units).float()


def _scatter(pattern: Pattern, values: Tensor) -> Tensor:
    positions, zeros = pattern.positions[: pattern.entries].long(), values.new_zeros(())
    flat = zeros.expand(pattern.tokens * pattern.units).scatter(
        0, positions, values[: len(positions)]
    )
    return flat.view(pattern.tokens, pattern.units)


def _gather(pattern: Pattern, matrix: Tensor) -> Tensor:
    values = matrix.reshape(-1).index_select(0, pattern.positions[: pattern.entries])
    return torch.nn.functional.pad(values, (0, len(pattern.positions) - pattern.entries))
