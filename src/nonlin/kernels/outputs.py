"""A tensor that a kernel will write, before it exists."""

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
    def like(cls, model: Tensor) -> Self:
        return cls(tuple(model.shape), dense_strides(model), model.dtype, model.device)

    def meta(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")

    def allocator(self) -> Callable[[], Tensor]:
        return backend_for(self.device).allocator(*self)


def dense_strides(model: Tensor) -> Strides:
    """The strides that torch gives a result computed from `model`."""
    if model.numel() and model.is_contiguous():
        return model.stride()
    order = torch.preserve_format if model.numel() else torch.contiguous_format
    return torch.empty_like(model, device="meta", memory_format=order).stride()
