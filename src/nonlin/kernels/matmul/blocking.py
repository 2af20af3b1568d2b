"""Splitting a product into tasks for threads, panels for the cache and tiles for registers."""

import functools
from typing import NamedTuple

TILE_ROWS = 6
# The float32 elements in a cache line.
LINE = 16
# The number of terms that are summed in a register before they are added to the total, as in MKL.
# The inner dimension is split only at multiples of it, so blocking and threads do not change the
# result.
RUN = 192

# A panel takes a little over half of the smallest L2 cache of processors with this vector width.
_PANEL_BY_LANES = {8: 96 * 768, 16: 192 * 768}
_DEPTH, _PACKED_DEPTH, _PACKED_ROWS = 4 * RUN, 2 * RUN, 172 * TILE_ROWS
# Packing a column of `b` takes as long as multiplying it with this many rows, for each lane.
_PACKING = 2


class Blocking(NamedTuple):
    tasks: int
    task_rows: int
    task_columns: int
    # The rows of `a` that are multiplied with a panel before the next panel is packed.
    block_rows: int
    panel_columns: int
    panel_depth: int


def tile_columns(lanes: int) -> int:
    """A tile's sums take 24 of AVX-512's 32 registers, or 12 of AVX2's 16."""
    return 64 if lanes == 16 else 2 * lanes


def column_unit(lanes: int) -> int:
    """A panel's width is a multiple of this, which fits both tiles and an epilogue's loop."""
    return 4 * lanes


@functools.lru_cache(maxsize=1024)
def blocking(
    rows: int, columns: int, depth: int, packs_a: bool, lanes: int, threads: int
) -> Blocking:
    """Choose the grid of tasks whose largest task has the lowest estimated time."""
    unit = column_unit(lanes)
    panel_depth = even_parts(depth, _PACKED_DEPTH if packs_a else _DEPTH, RUN)
    widest = _PANEL_BY_LANES[lanes] // panel_depth // unit * unit

    def grid(across: int) -> Blocking:
        task_rows = _round_up(-(-rows // (threads // across)), TILE_ROWS)
        share = -(-columns // across)
        panel_columns = even_parts(share, widest, unit)
        task_columns = _round_up(share, panel_columns)
        tasks = -(-rows // task_rows) * -(-columns // task_columns)
        block_rows = even_parts(task_rows, _PACKED_ROWS, TILE_ROWS) if packs_a else task_rows
        return Blocking(tasks, task_rows, task_columns, block_rows, panel_columns, panel_depth)

    def time(cut: Blocking) -> int:
        packing = _PACKING * lanes
        width = min(cut.task_columns, columns)
        return (cut.task_rows + packing) * (width + (packing if packs_a else packing // 4))

    return min(map(grid, range(1, threads + 1)), key=time)


def even_parts(total: int, most: int, unit: int) -> int:
    """The size, a multiple of `unit`, that splits `total` evenly into parts up to about `most`."""
    return _round_up(-(-total // -(-total // most)), unit)


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit
