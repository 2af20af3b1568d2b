"""A formula's values are a mix of tensors and floats. A kernel takes them as two sequences."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

type Tensors = Sequence[Tensor]
type Numbers = Sequence[float]
# The tensors are the inputs followed by the outputs.
type Kernel = Callable[[Tensors, Numbers], None]


def split(values: Iterable[Any]) -> tuple[list[Tensor], list[float]]:
    tensors, numbers = [], []
    for value in values:
        if type(value) is float:
            numbers.append(value)
        else:
            tensors.append(value)
    return tensors, numbers


def joined(is_number: Iterable[bool], tensors: Iterable[Any], numbers: Numbers) -> list[Any]:
    """The inverse of `split`."""
    sources = iter(tensors), iter(numbers)
    return [next(sources[which]) for which in is_number]


def kinds_of(values: Iterable[Any]) -> tuple[object, ...]:
    """A cache key with all the metadata of these values that dispatch may depend on."""
    kinds: tuple[object, ...] = ()
    for each in values:
        if type(each) is float:
            kinds += (None,)
        else:
            kinds += each.dtype, each.shape, each.stride(), each.get_device(), each.requires_grad
    return kinds
