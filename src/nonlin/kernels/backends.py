"""Choosing the code generator for a device."""

import importlib
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from nonlin.formula import Formula
from nonlin.kernels import cpu
from nonlin.kernels.layout import Layout, Strides, Tiling, Variant
from nonlin.kernels.operands import Kernel


class Backend(Protocol):
    def tile(self, layout: Layout, whole_rows: bool, sums_columns: bool) -> Tiling:
        """Split the layout into tasks."""

    def bind(
        self,
        formula: Formula,
        variant: Variant,
        layout: Layout,
        tiling: Tiling,
        device: torch.device,
    ) -> Kernel:
        """The formula's kernel, for operands of this layout."""

    def allocator(
        self, shape: tuple[int, ...], strides: Strides, dtype: torch.dtype, device: torch.device
    ) -> Callable[[], Tensor]:
        """A function that allocates such a tensor, uninitialised."""


def has_kernels(device: torch.device) -> bool:
    if device.type == "cuda":  # ROCm devices have this type too.
        return _cuda().serves(device)
    return device.type == "cpu" and cpu.host() is not None


def backend_for(device: torch.device) -> Backend:
    return _cuda() if device.type == "cuda" else cpu


def _cuda() -> Any:
    return importlib.import_module("nonlin.kernels.cuda")  # Loaded only where a GPU is used.
