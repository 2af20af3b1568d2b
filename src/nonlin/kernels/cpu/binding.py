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
_VECTOR_MULTIPLE = 128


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
    entry = _compiled(formula, variant, _widest_round(layout))
    row_tiles, column_tiles = tiling.counts(layout)
    elements = layout.rows * layout.columns
    tasks = row_tiles * column_tiles
    grain = max(1, tasks * _SERIAL_ELEMENTS // 2 // elements) if elements > _SERIAL_ELEMENTS else 0
    words = [tasks, grain, layout.rows, layout.columns, tiling.rows, tiling.columns, column_tiles]
    words += [*layout.sizes[:-1], *itertools.chain(*layout.strides)]
    geometry = struct.pack(f"{len(words)}q", *words)
    kinds = "".join("P" if each.dtype else "d" for each in (*variant.inputs, *variant.outputs))
    pack = struct.Struct(f"{len(geometry)}s{kinds}").pack

    address = torch.Tensor.data_ptr

    def run_on_tensors(operands: Sequence[Any]) -> None:
        entry(pack(geometry, *map(address, operands)))

    def run_with_numbers(operands: Sequence[Any]) -> None:
        entry(pack(geometry, *[v if type(v) is float else address(v) for v in operands]))

    run = run_with_numbers if "d" in kinds else run_on_tensors

    def run_on_huge_pages(operands: Sequence[Any]) -> None:
        for output in operands[len(variant.inputs) :]:
            ask_for_huge_pages(output)
        run(operands)

    return run_on_huge_pages if elements * variant.dtype.itemsize >= WORTH_HUGE_PAGES else run


def _widest_round(layout: Layout) -> int:
    """Each row ends in a round that is partly wasted, so short rows get narrow rounds."""
    if layout.rows == 1 or layout.columns >= 2048:
        return _VECTOR_MULTIPLE
    return 64 if layout.columns >= 256 else 32 if layout.columns >= 32 else 8


def _compiled(formula: Formula, variant: Variant, widest: int) -> Callable[[bytes], None]:
    if (variant, widest) not in formula.cache:
        # Imported at first use: llvmlite takes as long to load as all the rest of nonlin.
        from nonlin.kernels.cpu import jit, kernel

        target = host()
        assert target is not None
        module = kernel.build(formula, variant, target, widest)
        formula.cache[variant, widest] = jit.load(module, target)
    return formula.cache[variant, widest]
