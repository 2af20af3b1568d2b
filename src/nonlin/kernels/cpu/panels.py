"""Packing a panel, a few columns of part of a matrix, into contiguous memory.

In the matrix itself, the panel's rows are far apart and compete for the same cache sets, or the
panel is transposed.
"""

from collections.abc import Callable
from dataclasses import dataclass

from nonlin.kernels.cpu.builder import F32, I1, I8, I64, VOID, Builder, Value, word


@dataclass(frozen=True)
class Grid:
    """A float32 matrix in memory whose rows are `stride` elements apart."""

    pointer: Value
    stride: Value

    def at(self, builder: Builder, row: Value, column: Value = 0) -> Value:
        index = builder.add(builder.times(row, self.stride), word(column))
        return builder.offset(self.pointer, index, F32)

    def part(self, builder: Builder, row: Value, column: Value = 0) -> "Grid":
        """The submatrix that starts at this row and column."""
        return Grid(self.at(builder, row, column), self.stride)


def clear(builder: Builder, pointer: Value, count: Value) -> None:
    builder.invoke("llvm.memset.p0.i64", VOID, pointer, I8(0), builder.times(count, 4), I1(0))


def copy(b: Builder, source: Grid, target: Grid, rows: Value, columns: Value, lanes: int) -> None:
    whole = b.and_(columns, I64(-lanes))
    with b.loop(0, rows) as row:
        read_from, write_to = source.at(b, row.index), target.at(b, row.index)
        with b.loop(0, whole, lanes) as column:
            b.write(b.read(read_from, column.index, F32, lanes), write_to, column.index)
        with b.loop(whole, columns) as column:
            b.write(b.read(read_from, column.index, F32), write_to, column.index)


def transpose(
    b: Builder,
    source: Grid,
    target: Grid,
    rows: Value,
    columns: Value,
    lanes: int,
    along_rows: bool,
) -> None:
    """Write the source's rows as the target's columns.

    With `along_rows` the source is read in memory order. Otherwise the target is written in it.
    """

    def tiles(size: int) -> Callable[[Value, Value, Value, Value], None]:
        def move(top: Value, bottom: Value, left: Value, right: Value) -> None:
            spans = [(top, bottom), (left, right)][:: 1 if along_rows else -1]
            with b.loop(*spans[0], size) as outer, b.loop(*spans[1], size) as inner:
                row, column = (outer.index, inner.index)[:: 1 if along_rows else -1]
                read_from, write_to = source.part(b, row, column), target.part(b, column, row)
                tile = [b.read(read_from.at(b, index), 0, F32, size) for index in range(size)]
                for index, vector in enumerate(_transposed(b, tile)):
                    b.write(vector, write_to.at(b, index))

        return move

    size = min(lanes, 8)  # More rows at a power-of-two stride would not fit in one cache set.
    whole_rows, whole_columns = (b.and_(count, I64(-size)) for count in (rows, columns))
    tiles(size)(0, whole_rows, 0, whole_columns)
    tiles(1)(0, whole_rows, whole_columns, columns)
    tiles(1)(whole_rows, rows, 0, columns)


def _transposed(builder: Builder, tile: list[Value]) -> list[Value]:
    """Swap the off-diagonal quarters of the square, then those of each quarter, and so on."""
    size = half = len(tile)
    while half := half // 2:
        upper = [lane + (size - half if lane & half else 0) for lane in range(size)]
        lower = [lane + half for lane in upper]
        tile = [
            builder.shuffle(lower if row & half else upper, tile[row & ~half], tile[row | half])
            for row in range(size)
        ]
    return tile
