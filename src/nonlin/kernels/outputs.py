"""The metadata of a kernel's output, before it is allocated."""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from nonlin.kernels.backends import backend_for
from nonlin.kernels.layout import Strides


class Output(NamedTuple):
    shape: tuple[int, ...]
    strides: Strides
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def like(cls, tensor: Tensor) -> Self:
        return cls(tuple(tensor.shape), dense_strides(tensor), tensor.dtype, tensor.device)

    def meta(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")

    def allocator(self) -> Callable[[], Tensor]:
        return backend_for(self.device).allocator(*self)


def dense_strides(tensor: Tensor) -> Strides:
    """The strides that torch gives a result computed from `tensor`."""
    if tensor.numel() and tensor.is_contiguous():
        return tensor.stride()
    order = torch.preserve_format if tensor.numel() else torch.contiguous_format
    return torch.empty_like(tensor, device="meta", memory_format=order).stride()
