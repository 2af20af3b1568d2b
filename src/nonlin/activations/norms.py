"""LayerNorm and RMSNorm. Only the input and the weights are saved for backward."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nonlin.formula.formula import X
from nonlin.formula.graph import Node, where
from nonlin.formula.reductions import COUNT, row_max, row_mean, row_sum
from nonlin.kernels.plain import SIXTEEN_BIT
from nonlin.ops import uses_kernel
from nonlin.ops.dispatch_cache import DispatchCache, PreparedCall, run_prepared
from nonlin.ops.dtypes import dtype_in_torch
from nonlin.ops.rowwise import (
    GRAD_OUTPUT,
    RowOperation,
    by_autograd,
    prepare_rowwise,
)

_WEIGHT, _BIAS, _EPS = (Node("parameter", value=name) for name in ("weight", "bias", "eps"))

# A row whose squares might overflow is measured at this scale, where eps no longer matters.
_SHRINK = 2.0**-80
_HUGE = 1e15
_SHRUNKEN_EPS = 1e-37


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """(x - mean) / √(variance + eps) · weight + bias, over the last dimensions.

    Ba, Kiros and Hinton (2016).
    """
    return _layer_norms.call((input, _as_shape(normalized_shape), weight, bias, eps))


def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    offset: float = 0.0,
    round_first: bool = False,
) -> Tensor:
    """x / √(mean(x²) + eps) · (weight + offset). Zhang and Sennrich (2019).

    Args:
        offset: 1 where the weight is stored as w - 1, as in Gemma.
        round_first: Round the normalised value to the input's dtype before the weight multiplies
            it, as Llama does. The result then has the wider of the two dtypes.
    """
    return _rms_norms.call((input, _as_shape(normalized_shape), weight, eps, offset, round_first))


@DispatchCache
def _layer_norms(
    input: Tensor, shape: tuple[int, ...], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor | PreparedCall:
    values = _row_values(input, shape, weight, bias)
    if values is None:
        return _layer_norm_fallback(input, shape, weight, bias, eps)
    values = (*values, float(eps))
    dtype = dtype_in_torch(_layer_norm_in_torch, values)
    return _shaped_like(input, prepare_rowwise(_layer_norm(), dtype, *values))


@DispatchCache
def _rms_norms(
    input: Tensor,
    shape: tuple[int, ...],
    weight: Tensor | None,
    eps: float | None,
    offset: float,
    round_first: bool,
) -> Tensor | PreparedCall:
    offset = 0.0 if weight is None else float(offset)
    values = _row_values(input, shape, weight)
    if values is None:
        return _rms_norm_fallback(input, shape, weight, eps, offset, round_first)
    values = (*values, torch.finfo(torch.float32).eps if eps is None else float(eps))
    operation, in_torch = _rms_norm(offset, input.dtype if round_first else None)
    return _shaped_like(
        input, prepare_rowwise(operation, dtype_in_torch(in_torch, values), *values)
    )


def _as_shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    return (shape,) if isinstance(shape, int) else tuple(shape)


def _row_values(
    input: Tensor, shape: tuple[int, ...], *affine: Tensor | None
) -> tuple[Any, ...] | None:
    """The input and the weights flattened to rows, or None if the call must go to torch."""
    values = [input]
    for value, neutral in zip(affine, (1.0, 0.0), strict=False):
        values.append(neutral if value is None else value)  # type: ignore[arg-type]
    if not uses_kernel(*values) or not shape or input.shape[-len(shape) :] != shape:
        return None
    for value in affine:
        if value is not None and value.shape != shape:
            return None
    if len(shape) > 1:
        values = [v if type(v) is float else v.flatten(-len(shape)) for v in values]
    if values[0].shape[-1] < 2:
        return None
    return values[0] if values[0].stride(-1) == 1 else values[0].contiguous(), *values[1:]


def _shaped_like(input: Tensor, call: PreparedCall) -> Tensor | PreparedCall:
    return call if call.tensors[0].ndim == input.ndim else run_prepared(call).view(input.shape)


def _layer_norm_in_torch(x: Tensor, weight: Any, bias: Any, eps: float) -> Tensor:
    return _layer_norm_fallback(
        x, x.shape[-1:], _tensor_or_none(weight), _tensor_or_none(bias), eps
    )


def _layer_norm_fallback(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """The fallback. It accepts float32 weights with a 16-bit input, which torch's CUDA rejects."""
    if tuple(shape) == (1,) * len(shape):
        x = x - x  # One value is its own mean. torch's gradient of the weight would not cancel.
        if isinstance(bias, Tensor) and bias.shape == tuple(shape):
            # torch would sum the gradient of a 16-bit bias in 16 bits.
            zeros = _layer_norm_fallback(x, shape, weight, None, eps)
            return (zeros + bias).to(zeros.dtype)
    if isinstance(x, Tensor) and x.is_cuda and x.dtype in SIXTEEN_BIT:
        dtypes = [each.dtype for each in (weight, bias) if each is not None]
        if torch.float32 in dtypes and not torch.is_autocast_enabled("cuda"):
            return F.layer_norm(x.float(), shape, weight, bias, eps).to(x.dtype)
    return F.layer_norm(x, shape, weight, bias, eps)


def _rms_norm_fallback(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    eps: float | None,
    offset: float,
    round_first: bool,
) -> Tensor:
    if weight is None or not (offset or round_first):
        return F.rms_norm(x, list(shape), weight, eps)
    if round_first:
        return F.rms_norm(x, list(shape), None, eps).to(x.dtype) * (weight + offset)
    wide = torch.promote_types(x.dtype, torch.float32)
    return F.rms_norm(x.to(wide), list(shape), weight.to(wide) + offset, eps).to(x.dtype)


def _tensor_or_none(value: Any) -> Tensor | None:
    return None if isinstance(value, float) else value


@functools.cache
def _layer_norm() -> RowOperation:
    weighted = GRAD_OUTPUT * _WEIGHT
    mean, square = row_mean(X), row_mean(X * X)
    # One pass is enough, unless a large mean cancels in the variance or the squares overflow.
    needs_shift = ~((2 * mean * mean <= square) & (square < _HUGE**2))
    is_huge = row_max(abs(X), needs_shift) > _HUGE
    scale = where(needs_shift & is_huge, _SHRINK, 1)
    shifted = X * scale - where(needs_shift, row_sum(X * (1 / COUNT), needs_shift) * scale, 0)

    def moment(term: Node, unshifted: Node) -> Node:
        return where(needs_shift, row_mean(term, needs_shift), unshifted)

    shifted_mean = moment(shifted, mean)
    variance = Node("relu", moment(shifted * shifted, square) - shifted_mean * shifted_mean)
    rstd = 1 / Node("sqrt", variance + where(needs_shift & is_huge, _SHRUNKEN_EPS, _EPS))
    normalised = shifted * rstd - shifted_mean * rstd

    grad_mean = row_mean(weighted)
    grad_dot = (
        moment(weighted * shifted, row_mean(weighted * X)) - shifted_mean * grad_mean
    ) * rstd
    grad_input = (weighted - grad_mean - normalised * grad_dot) * (rstd * scale)
    return RowOperation(
        variables=(X, _WEIGHT, _BIAS, _EPS),
        value=normalised * _WEIGHT + _BIAS,
        gradients=(grad_input, GRAD_OUTPUT * normalised, GRAD_OUTPUT),
        saves="input",
        gradients_in_torch=by_autograd(_layer_norm_in_torch),
    )


@functools.lru_cache(maxsize=64)
def _rms_norm(
    offset: float, rounding: torch.dtype | None
) -> tuple[RowOperation, Callable[..., Tensor]]:
    def in_torch(x: Tensor, weight: Any, eps: float) -> Tensor:
        return _rms_norm_fallback(
            x, x.shape[-1:], _tensor_or_none(weight), eps, offset, bool(rounding)
        )

    def rounded(node: Node) -> Node:
        return Node("narrow", node, value=rounding) if rounding else node

    shrunken = X * _SHRINK
    is_huge = row_mean(X * X) > _HUGE**2
    square = where(is_huge, row_mean(shrunken * shrunken, is_huge), row_mean(X * X) + _EPS)
    scale, rstd = where(is_huge, _SHRINK, 1), 1 / Node("sqrt", square)
    normalised, weight = X * scale * rstd, _WEIGHT + offset if offset else _WEIGHT

    weighted = GRAD_OUTPUT * weight
    grad_dot = where(is_huge, row_mean(weighted * shrunken, is_huge), row_mean(weighted * X)) * rstd
    operation = RowOperation(
        variables=(X, _WEIGHT, _EPS),
        value=rounded(normalised) * weight,
        gradients=(
            (weighted - normalised * grad_dot) * (rstd * scale),
            GRAD_OUTPUT * rounded(normalised),
        ),
        saves="input",
        gradients_in_torch=by_autograd(in_torch),
    )
    return operation, in_torch
