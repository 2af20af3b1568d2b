"""Cutting a layout into tasks, and calling the kernel with it."""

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
) -> Kernel:
    entry = _compiled(formula, variant, *_round(layout, formula.reduces))
    # A single row without sums can be cut anywhere, so threads get equal shares of it.
    joins = layout.rows == 1 and not (formula.reduces or variant.sums)
    if joins:
        tiling = Tiling(1, _VECTOR_MULTIPLE)
    geometry, pack = _arguments(variant, layout, tiling, joins)

    def run(tensors: Tensors, numbers: Numbers) -> None:
        entry(pack(geometry, *numbers, *map(Tensor.data_ptr, tensors)))

    # The two passes of most activations. Without the stars, a small one takes a third less.
    def run_on_two(tensors: Tensors, numbers: Numbers) -> None:
        a, b = tensors
        entry(pack(geometry, a.data_ptr(), b.data_ptr()))

    def run_on_three(tensors: Tensors, numbers: Numbers) -> None:
        a, b, c = tensors
        entry(pack(geometry, a.data_ptr(), b.data_ptr(), c.data_ptr()))

    accesses = (*variant.inputs, *variant.outputs)
    has_numbers = any(each.dtype is None for each in accesses)
    return run if has_numbers else {2: run_on_two, 3: run_on_three}.get(len(accesses), run)


def bind_tasks(
    formula: Formula, variant: Variant, layout: Layout, tiling: Tiling, unit: int
) -> tuple[int, Callable[[Tensors, Numbers], bytes]]:
    """For a kernel that runs the tiles itself: the address of `work`, and what packs its block.

    `unit` divides the width of a tile.
    """
    entry: Any = _compiled(formula, variant, unit, layout.columns % unit == 0)
    geometry, pack = _arguments(variant, layout, tiling, joins=False)
    return entry.work, lambda tensors, numbers: pack(
        geometry, *numbers, *map(Tensor.data_ptr, tensors)
    )


def address_of(block: bytes) -> int:
    return ctypes.cast(block, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def _arguments(
    variant: Variant, layout: Layout, tiling: Tiling, joins: bool
) -> tuple[bytes, Callable[..., bytes]]:
    """The words that every call shares, and what joins them with its numbers and addresses."""
    row_tiles, column_tiles = tiling.counts(layout)
    elements = layout.rows * layout.columns
    tasks = row_tiles * column_tiles
    grain = max(1, tasks * _SERIAL_ELEMENTS // 2 // elements) if elements > _SERIAL_ELEMENTS else 0
    words = [tasks, grain, layout.rows, layout.columns, tiling.rows, tiling.columns, column_tiles]
    words += [joins, *layout.sizes[:-1], *itertools.chain(*layout.strides)]
    geometry = struct.pack(f"{len(words)}q", *words)
    floats = sum(each.dtype is None for each in variant.inputs)
    addresses = len(variant.inputs) + len(variant.outputs) - floats
    return geometry, struct.Struct(f"{len(geometry)}s{floats}d{addresses}P").pack


def _round(layout: Layout, reduces: bool) -> tuple[int, bool]:
    """The most columns to take at a time, and whether that divides the rows.

    A row's last round is otherwise partly wasted, so short rows get narrow rounds. The order of
    a sum follows the width, which then must not depend on the number of rows.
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
