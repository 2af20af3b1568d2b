"""Calling a formula's kernel with a layout."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nonlin.formula import Formula
from nonlin.kernels.cuda import fallback, jit, kernel
from nonlin.kernels.cuda.addressing import geometry
from nonlin.kernels.cuda.blocks import block_for
from nonlin.kernels.layout import Layout, Strides, Tiling, Variant
from nonlin.kernels.operands import Kernel, Numbers, Tensors, joined


def allocator(
    shape: tuple[int, ...], strides: Strides, dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)


def bind(
    formula: Formula, variant: Variant, layout: Layout, tiling: Tiling, device: torch.device
) -> Kernel:
    """The kernel for this layout. If Triton fails to compile or launch it, torch takes over."""
    launch = launcher(formula, variant, layout, tiling, device)
    is_number = [each.dtype is None for each in (*variant.inputs, *variant.outputs)]

    def run(tensors: Tensors, numbers: Numbers) -> None:
        nonlocal launch
        operands = joined(is_number, tensors, numbers) if numbers else tensors
        try:
            launch(operands)
        except Exception as error:
            if launch is in_torch or isinstance(error, torch.OutOfMemoryError):
                raise
            in_torch(operands)  # If the device itself has failed, torch raises its own error here.
            fallback.warn_once(device, error)
            launch = in_torch

    in_torch = functools.partial(fallback.run, formula, variant, layout, tiling)
    return run


def launcher(
    formula: Formula, variant: Variant, layout: Layout, tiling: Tiling, device: torch.device
) -> Callable[[Sequence[Any]], None]:
    """The kernel as a function of its operands. The first call compiles it."""
    block = block_for(variant, layout, tiling, formula.reduces, bool(formula.targets))
    integers = geometry(variant, block, layout, tiling)
    functions = formula.cache.setdefault("triton", {})
    if (variant, block) not in functions:
        source = kernel.source(formula, variant, block, integers)
        functions[variant, block] = jit.load(source, list(integers))
    # The grid's first axis has room for 2^31 - 1 tiles, which is more than any memory holds.
    tiles = math.prod(tiling.counts(layout))
    function = functions[variant, block]
    return jit.launcher(function, tiles, block.warps, tuple(integers.values()), device)
