"""The fallback: a formula as torch operations, with symbolic derivatives of every order.

Autograd's own derivative would cancel in the tails, and an untaken branch could leak NaN. So the
operations run inside a Function, whose backward applies the same Function to the gradient formula.
"""

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_compiling, is_dynamo_compiling

from nonlin import internals
from nonlin.formula import Formula
from nonlin.kernels.plain import constant_to_compiler, evaluate, only_selects
from nonlin.kernels.promotion import result_dtype
from nonlin.ops import guard


def apply(key: str, values: Sequence[Any]) -> Tensor:
    """Apply the formula with this key to numbers and tensors of any type."""
    if any(isinstance(value, torch.fx.Proxy) for value in values):
        return evaluate(key, values, None)
    if _is_strided_nested(values[0]):
        parts = [v.unbind() if _is_strided_nested(v) else repeat(v) for v in values]
        return torch.nested.as_nested_tensor([apply(key, p) for p in zip(*parts, strict=False)])
    dtype = result_dtype([value for value in values if isinstance(value, Tensor)])
    if not (dtype.is_floating_point or dtype.is_complex or _stays_integer(key, values)):
        dtype = torch.get_default_dtype()
    result = _differentiable(key, dtype, values)
    return result if result.dtype == dtype else result.to(dtype)


def _is_strided_nested(value: Any) -> bool:
    """Whether it is a strided nested tensor, as in TransformerEncoder. Few operations take one."""
    return isinstance(value, Tensor) and value.is_nested and value.layout == torch.strided


def _stays_integer(key: str, values: Sequence[Any]) -> bool:
    return only_selects(key) and all(isinstance(v, Tensor) or v == int(v) for v in values)


def _differentiable(key: str, dtype: torch.dtype, values: Sequence[Any]) -> Tensor:
    if not dtype.is_floating_point:
        return evaluate(key, values, dtype)
    needs_grad = torch.is_grad_enabled() and any(
        isinstance(value, Tensor) and value.requires_grad for value in values
    )
    is_transformed = internals.transforms_are_active() or guard.forward_mode_is_active()
    if is_transformed and is_dynamo_compiling():
        _hide_from_dynamo()
        return _untraced(key, dtype, *values)
    if is_compiling() and not is_transformed:
        return _Symbolic.apply(key, dtype, *values) if needs_grad else evaluate(key, values, dtype)
    if not (needs_grad or is_transformed) or guard.forbids_functions():
        return evaluate(key, values, dtype)
    return _SymbolicBothWays.apply(key, dtype, *values)


def _untraced(key: str, dtype: torch.dtype, *values: Any) -> Tensor:
    """Dynamo can neither transform a Function nor differentiate its backward. Its backend can."""
    return _differentiable(key, dtype, values)


@constant_to_compiler
def _hide_from_dynamo() -> None:
    torch.compiler.allow_in_graph(_untraced)


def gradients(
    key: str,
    values: Sequence[Any],
    needs_input_grad: Sequence[bool],
    grad_output: Tensor,
    dtype: torch.dtype,
) -> list[Tensor | None]:
    """The gradient of each value that needs one, and None for the others."""
    found: list[Tensor | None] = []
    for index in range(len(needs_input_grad)):
        value = values[index]
        if needs_input_grad[index]:
            terms = _differentiable(_gradient_key(key, index), dtype, (*values, grad_output))
            total = terms if terms.shape == value.shape else terms.sum_to_size(value.shape)
            found.append(total.to(value.dtype))
        else:
            found.append(None)
    return found


@constant_to_compiler
def _gradient_key(key: str, index: int) -> str:
    formula = Formula.by_key(key)
    return formula.gradient(tuple(i == index for i in range(len(formula.variables)))).key


class _Symbolic(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(key: str, dtype: torch.dtype, *values: Any) -> Tensor:
        return evaluate(key, values, dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.key, ctx.dtype, *values = inputs
        ctx.numbers = [None if isinstance(value, Tensor) else value for value in values]
        ctx.save_for_backward(*[value for value in values if isinstance(value, Tensor)])

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        needs_input_grad = ctx.needs_input_grad[2:]
        return (
            None,
            None,
            *gradients(ctx.key, _saved_values(ctx), needs_input_grad, grad_output, ctx.dtype),
        )


class _SymbolicBothWays(_Symbolic):
    """Adds forward-mode AD, which torch.compile cannot trace."""

    generate_vmap_rule = False  # The generated rule would run `jvp` where unpack_dual cannot.

    @staticmethod
    def vmap(
        info: Any, in_dims: tuple[int | None, ...], key: str, dtype: torch.dtype, *values: Any
    ) -> tuple[Tensor, int]:
        """Move the batch dimension first and equalise the ranks, so that broadcasting maps it."""
        pairs = list(zip(values, in_dims[2:], strict=True))
        rank = max(v.ndim - (dim is not None) for v, dim in pairs if isinstance(v, Tensor))
        aligned = [
            v if dim is None else v.movedim(dim, 0)[(slice(None), *[None] * (rank + 1 - v.ndim))]
            for v, dim in pairs
        ]
        return _differentiable(key, dtype, aligned), 0

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _Symbolic.setup_context(ctx, inputs, output)
        ctx.save_for_forward(*[value for value in inputs if isinstance(value, Tensor)])
        ctx.formula = Formula.by_key(ctx.key)  # A key alone would not keep it alive.

    @staticmethod
    def jvp(ctx: Any, _key: None, _dtype: None, *tangents: Tensor | None) -> Tensor:
        # torch turns forward mode off in here, which would lose the tangents of an outer jvp.
        with guard.enable_forward_mode():
            values = [
                unpack_dual(value, level=0).primal if isinstance(value, Tensor) else value
                for value in _saved_values(ctx)
            ]
            terms = [
                _differentiable(_gradient_key(ctx.key, index), ctx.dtype, (*values, tangent))
                for index, tangent in enumerate(tangents)
                if tangent is not None
            ]
            return sum(terms[1:], terms[0])


def _saved_values(ctx: Any) -> list[Any]:
    saved = list(ctx.saved_tensors)
    return [saved.pop(0) if number is None else number for number in ctx.numbers]
