"""The kernel of a dense product: out = addend + a @ b, then an epilogue on each finished part.

A task is a rectangle of `out`. It packs a panel of `b`, which stays in the L2 cache, and multiplies
it with a few rows of `a` at a time. A tile of the sums stays in registers.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from llvmlite import ir

from nonlin.kernels.cpu import panels
from nonlin.kernels.cpu.builder import F32, I64, POINTER, VOID, Builder, Value, filled, word
from nonlin.kernels.cpu.panels import Grid
from nonlin.kernels.cpu.tasks import Worker
from nonlin.kernels.matmul.blocking import LINE, RUN, TILE_ROWS, tile_columns

_UNROLLED = 4
# A transposed operand is packed from this many of its rows at a time, each read in order.
_STREAMS = 8
_WORK = ir.PointerType(ir.FunctionType(VOID, [I64, I64, POINTER]))


class Span(NamedTuple):
    start: Value
    count: Value


def product(work: Worker, lanes: int, **variant: bool) -> None:
    _Product(work, lanes, **variant).emit()


class _Product:
    """The arguments, in the order in which `launch` packs them, and the state of the loops."""

    def __init__(
        self, work: Worker, lanes: int, packs_a: bool, a_transposed: bool, b_transposed: bool
    ) -> None:
        self.work, self.builder = work, work.builder
        self.lanes, self.width = lanes, tile_columns(lanes)
        self.packs_a, self.a_transposed, self.b_transposed = packs_a, a_transposed, b_transposed
        b, number = work.builder, work.next_word
        self.rows, self.columns, self.depth = (number() for _ in range(3))
        self.task_rows, self.task_columns = number(), number()
        self.block_rows, self.panel_columns, self.panel_depth = (number() for _ in range(3))
        strides = [number() for _ in range(5)]
        scratch, self.out, self.a, self.b, self.addend = (Grid(number(POINTER), s) for s in strides)
        self.epilogue, self.epilogue_block = number(_WORK), number(POINTER)
        # The number of other matrices that the epilogue accesses, then each one's address and
        # stride.
        self.others, self.other_grids = number(), work.next_address()
        self.panel = scratch.at(b, work.first)
        self.packed_a = b.offset(self.panel, b.mul(self.panel_columns, self.panel_depth), F32)
        # Holds a tile's total between runs of `RUN` terms, and a partial tile at an edge of `out`.
        self.spare = Grid(b.stack(4 * TILE_ROWS * self.width), self.width)
        self.zeros = Grid(b.stack(4 * self.width), 0)
        panels.clear(b, self.zeros.pointer, self.width)

    def emit(self) -> None:
        b = self.builder
        across = b.ceil_div(self.columns, self.task_columns)
        with b.loop(self.work.first, self.work.stop) as task:
            top = b.mul(b.udiv(task.index, across), self.task_rows)
            left = b.mul(b.urem(task.index, across), self.task_columns)
            bottom = b.minimum(b.add(top, self.task_rows), self.rows)
            right = b.minimum(b.add(left, self.task_columns), self.columns)
            with (
                self._spans(top, bottom, self.block_rows) as self.block,
                self._spans(0, self.depth, self.panel_depth) as self.terms,
            ):
                if self.packs_a:
                    self._pack_a()
                with self._spans(left, right, self.panel_columns) as self.panel_span:
                    self._pack_panel()
                    self._pass_over_panel()

    @contextmanager
    def _spans(self, start: Value, stop: Value, size: Value) -> Iterator[Span]:
        b = self.builder
        with b.loop(start, stop, size) as loop:
            yield Span(loop.index, b.minimum(b.sub(word(stop), loop.index), size))

    def _strip(self, column: Value) -> Grid:
        """The panel's part for one tile, from this column of the panel on."""
        b = self.builder
        return Grid(b.offset(self.panel, b.mul(column, self.terms.count), F32), self.width)

    def _pack_panel(self) -> None:
        b, width = self.builder, self.width
        (k, depth), (left, breadth) = self.terms, self.panel_span
        whole = b.and_(breadth, I64(-width))
        with b.if_then(b.less(whole, breadth), likely=False):
            panels.clear(b, self._strip(whole).pointer, b.times(depth, width))
        if self.b_transposed:
            with self._spans(0, breadth, width) as (column, count):
                source, strip = self.b.part(b, b.add(left, column), k), self._strip(column)
                panels.transpose(b, source, strip, count, depth, self.lanes, along_rows=True)
            return
        with self._spans(0, depth, _STREAMS) as rows, self._spans(0, breadth, width) as columns:
            source = self.b.part(b, b.add(k, rows.start), b.add(left, columns.start))
            self._prefetch(source.part(b, _STREAMS), _STREAMS, level=1)
            strip = self._strip(columns.start).part(b, rows.start)
            panels.copy(b, source, strip, rows.count, columns.count, self.lanes)

    def _rows_of_a(self, row: Value) -> Grid:
        """The block of `a` from this row on. If `a` is transposed, so is each tile's part of it."""
        b, (k, depth) = self.builder, self.terms
        if self.a_transposed:
            return Grid(b.offset(self.packed_a, b.times(row, depth), F32), TILE_ROWS)
        if self.packs_a:
            return Grid(self.packed_a, b.add(depth, I64(LINE))).part(b, row)
        return self.a.part(b, b.add(self.block.start, row), k)

    def _pack_a(self) -> None:
        b, (k, depth), (top, height) = self.builder, self.terms, self.block
        if not self.a_transposed:
            panels.copy(b, self.a.part(b, top, k), self._rows_of_a(0), height, depth, self.lanes)
            return
        with self._spans(0, depth, _STREAMS) as terms, self._spans(0, height, TILE_ROWS) as rows:
            source = self.a.part(b, b.add(k, terms.start), b.add(top, rows.start))
            target = self._rows_of_a(rows.start).part(b, terms.start)
            with b.if_else(b.less(rows.count, TILE_ROWS), likely=False) as (short, whole):
                with short:
                    panels.copy(b, source, target, terms.count, rows.count, self.lanes)
                with whole, b.loop(0, terms.count) as term:
                    numbers = source.at(b, term.index)
                    b.prefetch(b.offset(numbers, 4 * LINE, F32))
                    b.write(b.read(numbers, 0, F32, TILE_ROWS), target.at(b, term.index))

    def _pass_over_panel(self) -> None:
        b, (k, depth), (left, breadth) = self.builder, self.terms, self.panel_span
        addend = _select_grid(b, b.less(k, 1), self.addend, self.out)
        has_addend = b.less(0, b.ptrtoint(addend.pointer, I64))
        is_last = b.icmp_signed("==", b.add(k, depth), self.depth)
        has_epilogue = b.and_(is_last, b.less(0, b.ptrtoint(self.epilogue_block, I64)))
        other_words = b.select(is_last, b.times(self.others, 2), I64(0))
        across, panel = (
            b.ceil_div(self.columns, self.panel_columns),
            b.udiv(left, self.panel_columns),
        )
        with self._spans(0, self.block.count, TILE_ROWS) as rows:
            row = b.add(self.block.start, rows.start)
            with self._spans(0, breadth, self.width) as columns:
                corner = row, b.add(left, columns.start)
                self._prefetch(self.out.part(b, *corner), TILE_ROWS, level=1)
                with b.loop(0, other_words, 2) as each:
                    words = b.offset(self.other_grids, each.index, I64)
                    other = Grid(b.read(words, 0, POINTER), b.read(words, 1, I64))
                    self._prefetch(other.part(b, *corner), TILE_ROWS, level=2)
                start = _select_grid(b, has_addend, addend.part(b, *corner), self.zeros)
                self._tile(rows, columns, start, self.out.part(b, *corner))
            with b.if_then(has_epilogue):
                task = b.add(b.mul(b.udiv(row, I64(TILE_ROWS)), across), panel)
                b.call(self.epilogue, [task, b.add(task, I64(1)), self.epilogue_block])

    def _prefetch(self, tile: Grid, rows: int, level: int) -> None:
        for row in range(rows):
            for column in range(0, self.width, LINE):
                self.builder.prefetch(tile.at(self.builder, row, column), level)

    def _tile(self, rows: Span, columns: Span, addend: Grid, out: Grid) -> None:
        b, lanes, spare, depth = self.builder, self.lanes, self.spare, self.terms.count
        is_edge = b.or_(b.less(rows.count, TILE_ROWS), b.less(columns.count, self.width))
        with b.if_then(is_edge, likely=False):
            panels.clear(b, spare.pointer, TILE_ROWS * self.width)
            panels.copy(b, addend, spare, rows.count, columns.count, lanes)
        first, last = (_select_grid(b, is_edge, spare, each) for each in (addend, out))
        factors, ahead = self._factors(rows, b.udiv(columns.start, I64(self.width)))
        strip = self._strip(columns.start)
        places = [(row, at) for row in range(TILE_ROWS) for at in range(0, self.width, lanes)]
        with self._spans(0, depth, RUN) as (start, count):
            whole, stop = b.add(start, b.and_(count, I64(-_UNROLLED))), b.add(start, count)
            with b.loop(start, whole, _UNROLLED, [filled(F32, lanes, 0)] * len(places)) as loop:
                for row in ahead:
                    b.prefetch(b.offset(row, loop.index, F32), level=2)
                for term in range(_UNROLLED):
                    k = b.add(loop.index, I64(term))
                    loop.carried = self._add_term(factors, strip, k, loop.carried)
            with b.loop(whole, stop, 1, loop.carried) as rest:
                rest.carried = self._add_term(factors, strip, rest.index, rest.carried)
            source = _select_grid(b, b.less(start, 1), first, spare)
            target = _select_grid(b, b.less(stop, depth), spare, last)
            for place, run in zip(places, rest.carried, strict=True):
                total = b.fadd(b.read(source.at(b, *place), 0, F32, lanes), run)
                b.write(total, target.at(b, *place))
        with b.if_then(is_edge, likely=False):
            panels.copy(b, spare, out, rows.count, columns.count, lanes)

    def _factors(self, rows: Span, strip: Value) -> tuple[list[Value], list[Value]]:
        """The addresses of a tile's rows of `a`, and of the next rows that this strip prefetches.

        At an edge the last row is repeated.
        """
        b, part = self.builder, self._rows_of_a(rows.start)
        if self.a_transposed:
            following = Grid(part.at(b, self.terms.count), self.terms.count)
        else:
            following = part.part(b, TILE_ROWS)
        last = b.sub(rows.count, I64(1))
        by_row = Grid(part.pointer, 1) if self.a_transposed else part
        factors = [by_row.at(b, b.minimum(row, last)) for row in range(TILE_ROWS)]
        share = 2 if self.width > 16 else 1  # A panel has three wide strips, or six narrow ones.
        first = b.minimum(b.times(strip, share), TILE_ROWS - share)
        return factors, [following.at(b, b.add(first, I64(row))) for row in range(share)]

    def _add_term(
        self, factors: list[Value], strip: Grid, k: Value, sums: list[Value]
    ) -> list[Value]:
        b, lanes = self.builder, self.lanes
        vectors = [b.read(strip.at(b, k), at, F32, lanes) for at in range(0, self.width, lanes)]
        index, old = b.times(k, TILE_ROWS if self.a_transposed else 1), iter(sums)
        numbers = (b.splat(b.read(each, index, F32), lanes) for each in factors)
        return [
            b.intrinsic("fma", number, each, next(old)) for number in numbers for each in vectors
        ]


def _select_grid(b: Builder, condition: Value, first: Grid, second: Grid) -> Grid:
    strides = word(first.stride), word(second.stride)
    return Grid(b.select(condition, first.pointer, second.pointer), b.select(condition, *strides))
