"""Splitting a layout into tasks, and calling the compiled kernel with it."""

import ctypes
import itertools
import math
import struct
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nonlin.formula import Formula
from nonlin.kernels.cpu.target import host
from nonlin.kernels.layout import Layout, Tiling, Variant
from nonlin.kernels.operands import Kernel, Numbers, Tensors

# torch uses one thread up to this size, and so must we: after a raw fork, a parallel region hangs.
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
    if sums_columns:  # Leaves fewer partial sums to add, each too short to build up rounding error.
        rows = max(rows, min(256, layout.rows // 32))
    return Tiling(rows, columns)


def bind(
    formula: Formula, variant: Variant, layout: Layout, tiling: Tiling, device: torch.device
) -> Kernel:
    entry = _compiled(formula, variant, *_loop_width(layout, formula.reduces))
    # A single row without sums can be split anywhere, so each thread gets one equal part of it.
    merges_tiles = layout.rows == 1 and not (formula.reduces or variant.sums)
    if merges_tiles:
        tiling = Tiling(1, _VECTOR_MULTIPLE)
    geometry, pack = _arguments(variant, layout, tiling, merges_tiles)

    def run(tensors: Tensors, numbers: Numbers) -> None:
        entry(pack(geometry, *numbers, *map(Tensor.data_ptr, tensors)))

    # Most activations' forward and backward. Without unpacking, a small call is a third shorter.
    def run_two_tensors(tensors: Tensors, numbers: Numbers) -> None:
        a, b = tensors
        entry(pack(geometry, a.data_ptr(), b.data_ptr()))

    def run_three_tensors(tensors: Tensors, numbers: Numbers) -> None:
        a, b, c = tensors
        entry(pack(geometry, a.data_ptr(), b.data_ptr(), c.data_ptr()))

    accesses = (*variant.inputs, *variant.outputs)
    has_numbers = any(each.dtype is None for each in accesses)
    return (
        run if has_numbers else {2: run_two_tensors, 3: run_three_tensors}.get(len(accesses), run)
    )


def bind_tasks(
    formula: Formula, variant: Variant, layout: Layout, tiling: Tiling, unit: int
) -> tuple[int, Callable[[Tensors, Numbers], bytes]]:
    """For a kernel that runs the tiles itself: `work`'s address, and a packer of its arguments.

    `unit` divides the width of a tile.
    """
    entry: Any = _compiled(formula, variant, unit, layout.columns % unit == 0)
    geometry, pack = _arguments(variant, layout, tiling, merges_tiles=False)
    return entry.work, lambda tensors, numbers: pack(
        geometry, *numbers, *map(Tensor.data_ptr, tensors)
    )


def address_of(block: bytes) -> int:
    return ctypes.cast(block, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def _arguments(
    variant: Variant, layout: Layout, tiling: Tiling, merges_tiles: bool
) -> tuple[bytes, Callable[..., bytes]]:
    """The arguments that all calls share, and a function that appends numbers and addresses."""
    row_tiles, column_tiles = tiling.counts(layout)
    elements = layout.rows * layout.columns
    tasks = row_tiles * column_tiles
    grain = max(1, tasks * _SERIAL_ELEMENTS // 2 // elements) if elements > _SERIAL_ELEMENTS else 0
    words = [tasks, grain, layout.rows, layout.columns, tiling.rows, tiling.columns, column_tiles]
    words += [merges_tiles, *layout.sizes[:-1], *itertools.chain(*layout.strides)]
    geometry = struct.pack(f"{len(words)}q", *words)
    floats = sum(each.dtype is None for each in variant.inputs)
    addresses = len(variant.inputs) + len(variant.outputs) - floats
    return geometry, struct.Struct(f"{len(geometry)}s{floats}d{addresses}P").pack


def _loop_width(layout: Layout, reduces: bool) -> tuple[int, bool]:
    """The most columns for one loop iteration, and whether that number divides the row length.

    A row's last iteration is otherwise partly wasted, so short rows get a narrow loop. The width
    sets the order of summation, so for a reduction it must not depend on the number of rows.
    """
    if layout.rows == 1 and not reduces:
        return _VECTOR_MULTIPLE, False  # One kernel serves every size.
    columns = layout.columns
    if columns % 32 == 0:
        return math.gcd(columns, _VECTOR_MULTIPLE), True
    return 128 if columns >= 2048 else 64 if columns >= 256 else 32 if columns >= 32 else 8, False


def _compiled(
    formula: Formula, variant: Variant, widest: int, divides: bool
) -> Callable[[bytes], None]:
    entry = formula.cache.get((variant, widest, divides))
    if entry is None:
        # Imported at first use: llvmlite takes as long to load as all the rest of nonlin.
        from nonlin.kernels.cpu import jit, kernel

        target = host()
        assert target is not None
        code = kernel.build(formula, variant, target, widest, divides)
        entry = formula.cache[variant, widest, divides] = jit.load(code, target)
    return entry
