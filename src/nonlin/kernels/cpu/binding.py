"""Cutting a layout into tasks, and calling the kernel with it."""

import itertools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch

from nonlin.formula import Formula
from nonlin.kernels.cpu.pages import WORTH_HUGE_PAGES, ask_for_huge_pages
from nonlin.kernels.cpu.target import host
from nonlin.kernels.layout import Layout, Tiling, Variant

# torch stays on one thread up to here. After a raw fork, any parallel region would hang.
_SERIAL_ELEMENTS = 32_768
_TILE_ELEMENTS = 8192
_VECTOR_MULTIPLE = 64


def tile(layout: Layout, whole_rows: bool, sums_columns: bool) -> Tiling:
    """Tiles that stay in the cache, in a number that threads can share evenly."""
    is_gathered = any(strides[-1] > 2 for strides in layout.strides)
    longest = 1024 if is_gathered or sums_columns else _TILE_ELEMENTS
    pieces = 1 if whole_rows else 1 << (math.ceil(layout.columns / longest) - 1).bit_length()
    columns = math.ceil(layout.columns / pieces / _VECTOR_MULTIPLE) * _VECTOR_MULTIPLE
    rows = max(1, _TILE_ELEMENTS // min(columns, layout.columns))
    if sums_columns:  # Fewer lines of sums are left to add, and none grows long enough to drift.
        rows = max(rows, min(256, layout.rows // 32))
    return Tiling(rows, columns)


def bind(
    formula: Formula, variant: Variant, layout: Layout, tiling: Tiling, device: torch.device
) -> Callable[[Sequence[Any]], None]:
    """A function that runs the kernel on operands, inputs then outputs, that have this layout."""
    entry = _compiled(formula, variant)
    row_tiles, column_tiles = tiling.counts(layout)
    elements = layout.rows * layout.columns
    tasks = row_tiles * column_tiles
    grain = max(1, tasks * _SERIAL_ELEMENTS // 2 // elements) if elements > _SERIAL_ELEMENTS else 0
    words = [tasks, grain, layout.rows, layout.columns, tiling.rows, tiling.columns, column_tiles]
    words += [*layout.sizes[:-1], *itertools.chain(*layout.strides)]
    geometry = struct.pack(f"{len(words)}q", *words)
    kinds = "".join("P" if each.dtype else "d" for each in (*variant.inputs, *variant.outputs))
    pack = struct.Struct(f"{len(geometry)}s{kinds}").pack

    def run(operands: Sequence[Any]) -> None:
        entry(pack(geometry, *[v if type(v) is float else v.data_ptr() for v in operands]))

    def run_on_huge_pages(operands: Sequence[Any]) -> None:
        for output in operands[len(variant.inputs) :]:
            ask_for_huge_pages(output)
        run(operands)

    return run_on_huge_pages if elements * variant.dtype.itemsize >= WORTH_HUGE_PAGES else run


def _compiled(formula: Formula, variant: Variant) -> Callable[[bytes], None]:
    if variant not in formula.cache:
        # Imported at first use: llvmlite takes as long to load as all the rest of nonlin.
        from nonlin.kernels.cpu import jit, kernel

        target = host()
        assert target is not None
        formula.cache[variant] = jit.load(kernel.build(formula, variant, target), target)
    return formula.cache[variant]
