"""softmax and log_softmax. As in torch, they save their output for backward."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nonlin.formula.formula import X
from nonlin.formula.graph import Node
from nonlin.formula.reductions import row_max, row_sum
from nonlin.ops import uses_kernel
from nonlin.ops.dispatch_cache import DispatchCache, PreparedCall, run_prepared
from nonlin.ops.dtypes import dtype_in_torch
from nonlin.ops.observing import is_observed
from nonlin.ops.rowwise import GRAD_OUTPUT, RowOperation, prepare_rowwise


def softmax(input: Tensor, dim: int = -1, *, dtype: torch.dtype | None = None) -> Tensor:
    """exp(x) / Σ exp(x) along `dim`. With `dtype`, the input is converted to it first."""
    return _softmaxes.call((input, dim, dtype))


def log_softmax(input: Tensor, dim: int = -1, *, dtype: torch.dtype | None = None) -> Tensor:
    """x - log Σ exp(x) along `dim`. With `dtype`, the input is converted to it first."""
    return _log_softmaxes.call((input, dim, dtype))


def _along(
    operation: RowOperation,
    in_torch: Callable[..., Tensor],
    input: Tensor,
    dim: int,
    dtype: torch.dtype | None,
) -> Tensor | PreparedCall:
    if dim is None:
        raise TypeError("Say along which dimension to normalise, as in dim=-1, and not dim=None.")
    if dtype is not None and dtype != torch.float32:  # A kernel widens to float32 as it reads.
        input = input.to(dtype)
    if is_observed() or not uses_kernel(input):  # Observers recognise only torch's softmax.
        return in_torch(input, dim, dtype)
    if not input.ndim or input.size(dim) < 2 or input.stride(dim) != 1:
        return in_torch(input, dim, dtype)
    dtype = dtype or dtype_in_torch(in_torch, [input])
    if dim in (-1, input.ndim - 1):
        return prepare_rowwise(operation, dtype, input)
    rows = run_prepared(prepare_rowwise(operation, dtype, input.movedim(dim, -1)))
    return rows.movedim(-1, dim).contiguous()


def _softmax_of_rows(x: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    return torch.softmax(x, dim, dtype=dtype)


def _log_softmax_of_rows(x: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    return torch.log_softmax(x, dim, dtype=dtype)


def _softmax_gradient(values: Sequence[Any], _: object, grad_output: Tensor) -> list[Tensor]:
    (y,) = values
    return [y * (grad_output - (grad_output * y).sum(-1, keepdim=True))]


def _log_softmax_gradient(values: Sequence[Any], _: object, grad_output: Tensor) -> list[Tensor]:
    (y,) = values
    return [grad_output - y.exp() * grad_output.sum(-1, keepdim=True)]


_SHIFTED = X - row_max(X)
_TERM = Node("decay", _SHIFTED)
_KEPT_TERM = Node("kept", _TERM)  # Stored between the passes over a row, not computed twice.
_Y = X  # In a gradient, the first variable stands for the output.

_SOFTMAX = RowOperation(
    variables=(X,),
    value=_KEPT_TERM * (1 / row_sum(_KEPT_TERM)),
    gradients=(_Y * (GRAD_OUTPUT - row_sum(GRAD_OUTPUT * _Y)),),
    saves="output",
    gradients_in_torch=_softmax_gradient,
)
_LOG_SOFTMAX = RowOperation(
    variables=(X,),
    value=_SHIFTED - Node("log", row_sum(_TERM)),
    gradients=(GRAD_OUTPUT - Node("decay", _Y) * row_sum(GRAD_OUTPUT),),
    saves="output",
    gradients_in_torch=_log_softmax_gradient,
)

_softmaxes = DispatchCache(partial(_along, _SOFTMAX, _softmax_of_rows))
_log_softmaxes = DispatchCache(partial(_along, _LOG_SOFTMAX, _log_softmax_of_rows))
