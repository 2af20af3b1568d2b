"""Splitting a layout into tiles, one for each Triton program, and a tile into blocks."""

import math
from dataclasses import dataclass

from nonlin.kernels.layout import Layout, Tiling, Variant

# 16 for each thread of four warps: two 16-byte loads in flight, even of a 16-bit input.
BLOCK_ELEMENTS = 2048
# Each width compiles a separate kernel, so there are few.
_WIDTHS = (2048, 512, 128, 32)
_ELEMENTS_PER_WARP = 512
# ROCm's warps have 64 threads, and a block has 1024 at most.
_MAX_WARPS = 16
# The longest row whose values fit in a multiprocessor's 65,536 registers. A gradient has more.
_LONGEST_HELD_ROW, _LONGEST_HELD_GRADIENT_ROW = 16384, 8192
_SWEEP_WIDTH = 4096
# Each tile writes a row of partial column sums. So there are only enough tiles to fill a large GPU,
# unless a running sum would get long enough to build up rounding error.
_TILES_OF_WHOLE_ROWS, _TILES = 512, 2048
_MIN_TERMS, _MAX_TERMS = 4, 256


@dataclass(frozen=True)
class BlockShape:
    """What a kernel is specialised for besides its `Variant`. A block is held in registers."""

    rows: int
    columns: int
    warps: int
    # Whether the layout has a single axis, so that no row index is needed.
    is_flat: bool
    # The blocks across a tile, or 0 for a loop over any number. Unless there is just one, a row is
    # read again for each level of reductions.
    pieces: int
    # A divisor of the number of columns and of each stride between dense rows. With 8, every access
    # can be 16 bytes wide.
    unit: int


def tile(layout: Layout, whole_rows: bool, sums_columns: bool) -> Tiling:
    """A tile is one block, or a stack of blocks if columns are summed, on any device."""
    columns = _width(layout, whole_rows)
    height = _height(columns)
    if not sums_columns:
        return Tiling(height, columns)
    blocks = math.prod(Tiling(height, columns).counts(layout))
    terms = math.ceil(blocks / (_TILES_OF_WHOLE_ROWS if whole_rows else _TILES))
    return Tiling(height * min(max(terms, _MIN_TERMS), _MAX_TERMS), columns)


def block_for(
    variant: Variant, layout: Layout, tiling: Tiling, whole_rows: bool, is_gradient: bool
) -> BlockShape:
    longest = _LONGEST_HELD_GRADIENT_ROW if is_gradient else _LONGEST_HELD_ROW
    sweeps = whole_rows and tiling.columns > longest
    rows, columns = _height(tiling.columns), _SWEEP_WIDTH if sweeps else tiling.columns
    sums = max(1, sum(each.sums == "columns" for each in variant.outputs))
    loops = sweeps and tiling.columns * sums > _LONGEST_HELD_ROW
    pieces = 0 if loops else tiling.columns // columns
    # Half as many elements for each thread if it holds several values for each element.
    warps = rows * columns // _ELEMENTS_PER_WARP * (2 if is_gradient or sweeps else 1)
    accesses = zip((*variant.inputs, *variant.outputs), layout.strides, strict=True)
    between_rows = [each for access, steps in accesses if access.step == 1 for each in steps[:-1]]
    unit = math.gcd(8, layout.columns, *between_rows)
    is_flat = not whole_rows and not variant.outer_axes
    # One kernel handles all other lengths, vectorised except in its last block.
    if is_flat and unit < 8:
        unit = 1
    return BlockShape(rows, columns, min(warps, _MAX_WARPS), is_flat, pieces, unit)


def _width(layout: Layout, whole_rows: bool) -> int:
    if whole_rows:
        return max(_WIDTHS[-1], 1 << (layout.columns - 1).bit_length())
    if len(layout.sizes) == 1:
        return BLOCK_ELEMENTS
    is_transposed = any(steps[-1] > 2 and 1 in steps[:-1] for steps in layout.strides)
    if is_transposed:  # A tall block uses all of each cache line that it fetches.
        return _WIDTHS[-1]
    fitting = (width for width in _WIDTHS if -layout.columns % width <= layout.columns / 8)
    return next(fitting, _WIDTHS[-1])


def _height(width: int) -> int:
    return max(1, BLOCK_ELEMENTS // width)
