"""Calling a formula's kernel with a layout."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from nonlin.formula import Formula
from nonlin.kernels.cuda import jit, kernel
from nonlin.kernels.cuda.addressing import geometry
from nonlin.kernels.cuda.blocks import block_for
from nonlin.kernels.layout import Layout, Tiling, Variant


def bind(
    formula: Formula, variant: Variant, layout: Layout, tiling: Tiling, device: torch.device
) -> Callable[[Sequence[Any]], None]:
    """A function that runs the kernel on operands, inputs then outputs, that have this layout."""
    block = block_for(variant, layout, tiling, formula.reduces, bool(formula.targets))
    integers = geometry(variant, block, layout, tiling)
    if (variant, block) not in formula.cache:
        source = kernel.source(formula, variant, block, integers)
        formula.cache[variant, block] = jit.load(source, list(integers))
    # The grid's first axis has room for 2^31 - 1 tiles, which is more than any memory holds.
    tiles = math.prod(tiling.counts(layout))
    function = formula.cache[variant, block]
    return jit.launcher(function, tiles, block.warps, tuple(integers.values()), device)
