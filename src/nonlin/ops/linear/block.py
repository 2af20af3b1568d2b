"""Describing a block, and deciding which blocks the kernels take."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from nonlin.formula import Formula
from nonlin.kernels.cpu import host
from nonlin.kernels.cpu.memory import address_to_read
from nonlin.kernels.matmul import engines
from nonlin.ops.dispatch_cache import is_deferring
from nonlin.ops.guard import is_plain_weight, is_traced, needs_grad, uses_kernel
from nonlin.ops.observing import is_observed

# In inference, a hidden tensor this large is computed in slabs even with torch's own products.
_LARGE_HIDDEN = 2**22


class Projection(NamedTuple):
    """`torch.nn.functional.linear`, not yet computed."""

    input: "Tensor | Applied"
    weight: Tensor
    bias: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.input.shape[:-1], self.weight.shape[0])


class Applied(NamedTuple):
    """A pointwise formula, not yet computed. A value is a tensor, a float or a `Projection`."""

    formula: Formula
    values: tuple[Any, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values[0].shape)


def tensors_of(block: Any) -> Iterator[Tensor]:
    if isinstance(block, tuple):
        for each in block:
            yield from tensors_of(each)
    elif isinstance(block, Tensor):
        yield block


def are_float32(*tensors: Tensor | None) -> bool:
    """Whether these are plain float32 CPU tensors that a kernel may read now, outside autocast."""
    return (
        uses_kernel()
        and not torch.is_autocast_enabled("cpu")
        and all(_is_readable(each) for each in tensors if each is not None)
    )


def _is_readable(tensor: Tensor) -> bool:
    is_plain = is_plain_weight(tensor) and tensor.dtype is torch.float32 and tensor.is_cpu
    return is_plain and bool(address_to_read(tensor))


def is_worth_projecting(input: Any) -> bool:
    """A first check of the input, which is fast enough for one token and invisible to tracers."""
    if is_traced() or type(input) not in (Tensor, Parameter) or input.is_nested:
        return False
    return (
        input.dtype is torch.float32
        and input.numel() >= engines.SHORTEST_SIDE * input.shape[-1:].numel()
    )


def projection_of(input: Any, weight: Any, bias: Any) -> Projection | None:
    """The `Projection` for these arguments, or None if `F.linear` should compute it."""
    gains = is_worth_projecting(input) and can_project(input.shape, weight, bias)
    return Projection(input, weight, bias) if gains and are_float32(input) else None


def shapes_match(shape: tuple[int, ...], weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the weight is a matrix for inputs of this shape, and the bias a vector for it."""
    return weight.shape[1:] == shape[-1:] and (bias is None or bias.shape == weight.shape[:1])


def has_engine(shape: tuple[int, ...], units: int) -> bool:
    """Whether nonlin has a faster product than torch's from this input shape to `units` outputs."""
    return engines.engine_for(math.prod(shape[:-1]), shape[-1], units) is not None


def can_project(shape: tuple[int, ...], weight: Tensor, bias: Tensor | None = None) -> bool:
    """Whether to use `evaluate` instead of `F.linear` for a float32 input of this shape."""
    if (
        type(weight) not in (Tensor, Parameter)
        or weight.shape[1:] != shape[-1:]
        or not weight.is_cpu
    ):
        return False
    tokens, (units, features) = math.prod(shape[:-1]), weight.shape
    is_wide = not torch.is_grad_enabled() and tokens * max(units, features) >= _LARGE_HIDDEN
    if host() is None or not (is_wide or has_engine(shape, units)):
        return False
    return are_float32(weight, bias) and shapes_match(shape, weight, bias) and not is_deferring()


def fits_epilogue(formula: Formula, values: Iterable[Any], shape: tuple[int, ...]) -> bool:
    """Whether a product can apply the formula to its result, which has this shape.

    Each tensor must have that shape, or be a scalar or per-unit vector that needs no gradient.
    """
    tensors = [each for each in values if isinstance(each, Tensor)]
    if formula.reduces or is_observed() or not are_float32(*tensors):
        return False
    small = [each for each in tensors if each.shape != shape]
    return not needs_grad(small) and all(
        each.ndim <= len(shape) and each.shape[-1:].numel() == each.numel() in (1, shape[-1])
        for each in small
    )
