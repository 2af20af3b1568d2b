"""Which code generator serves a device."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from nonlin.formula import Formula
from nonlin.kernels import cpu
from nonlin.kernels.layout import Layout, Tiling, Variant


class Backend(Protocol):
    def tile(self, layout: Layout, whole_rows: bool, sums_columns: bool) -> Tiling:
        """How to cut the layout into tasks."""

    def bind(
        self,
        formula: Formula,
        variant: Variant,
        layout: Layout,
        tiling: Tiling,
        device: torch.device,
    ) -> Callable[[Sequence[Any]], None]:
        """A function that runs the kernel on operands of this layout: inputs, then outputs."""


def has_kernels(device: torch.device) -> bool:
    if device.type == "cuda":  # ROCm's devices go by that name too.
        return _cuda().serves(device)
    return device.type == "cpu" and cpu.host() is not None


def backend_for(device: torch.device) -> Backend:
    return _cuda() if device.type == "cuda" else cpu


def _cuda() -> Any:
    return importlib.import_module("nonlin.kernels.cuda")  # Loaded only where a GPU is used.
