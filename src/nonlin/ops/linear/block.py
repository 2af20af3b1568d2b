"""The description of a block, and which blocks the kernels take."""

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

# In inference a hidden tensor this large is better kept in slabs, whoever computes the products.
_WIDE = 2**22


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
    """Whether a product may read these tensors now, and would give torch's dtype."""
    return (
        uses_kernel()
        and not torch.is_autocast_enabled("cpu")
        and all(_is_readable(each) for each in tensors if each is not None)
    )


def _is_readable(tensor: Tensor) -> bool:
    is_plain = is_plain_weight(tensor) and tensor.dtype is torch.float32 and tensor.is_cpu
    return is_plain and bool(address_to_read(tensor))


def is_worth_projecting(input: Any) -> bool:
    """A test that is quick enough for one token, and that no tracer records."""
    if is_traced() or type(input) not in (Tensor, Parameter) or input.is_nested:
        return False
    return (
        input.dtype is torch.float32
        and input.numel() >= engines.SHORTEST_SIDE * input.shape[-1:].numel()
    )


def projection_of(input: Any, weight: Any, bias: Any) -> Projection | None:
    """None where `torch.nn.functional.linear` is to take these arguments."""
    gains = is_worth_projecting(input) and can_project(input.shape, weight, bias)
    return Projection(input, weight, bias) if gains and are_float32(input) else None


def can_project(shape: tuple[int, ...], weight: Tensor, bias: Tensor | None = None) -> bool:
    """Whether a float32 input of this shape gains from being projected here."""
    if (
        type(weight) not in (Tensor, Parameter)
        or weight.shape[1:] != shape[-1:]
        or not weight.is_cpu
    ):
        return False
    tokens, (units, features) = math.prod(shape[:-1]), weight.shape
    is_wide = not torch.is_grad_enabled() and tokens * max(units, features) >= _WIDE
    if host() is None or not (is_wide or engines.engine_for(tokens, features, units)):
        return False
    return (
        are_float32(weight, bias)
        and (bias is None or bias.shape == (units,))
        and not is_deferring()
    )


def fits_epilogue(formula: Formula, values: Iterable[Any], shape: tuple[int, ...]) -> bool:
    """Whether each tensor has this shape, or is a fixed number or a fixed value for each unit."""
    tensors = [each for each in values if isinstance(each, Tensor)]
    if formula.reduces or is_observed() or not are_float32(*tensors):
        return False
    small = [each for each in tensors if each.shape != shape]
    return not needs_grad(small) and all(
        each.ndim <= len(shape) and each.shape[-1:].numel() == each.numel() in (1, shape[-1])
        for each in small
    )
