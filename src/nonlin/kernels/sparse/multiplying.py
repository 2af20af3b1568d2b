"""The kernels of the three sparse products.

All have the same structure. A panel of the weight stays in the cache, and a strip of one token's
features in registers. Each active entry of the token combines that strip with one row of the panel.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from nonlin.kernels.cpu import panels, reductions
from nonlin.kernels.cpu.builder import F32, I32, I64, POINTER, Value
from nonlin.kernels.cpu.panels import Grid
from nonlin.kernels.cpu.storage import Stream
from nonlin.kernels.cpu.tasks import Worker
from nonlin.kernels.sparse.blocking import panel_width

_TOKENS_AHEAD = 2


class _Product:
    """The arguments of a product, and the current panel and token of its loops."""

    def __init__(self, work: Worker, lanes: int, transposed: bool) -> None:
        self.work, self.lanes, self.transposed = work, lanes, transposed
        self.b, self.width = work.builder, panel_width(lanes)
        self.tasks, self.tokens, self.units, self.features, self.band, self.length = (
            work.next_word() for _ in range(6)
        )
        scratch, self.starts, self.positions, self.values, rows, weight = (
            work.next_word(POINTER) for _ in range(6)
        )
        b = self.b
        self.panel = Grid(Grid(scratch, self.width).at(b, b.mul(work.first, self.band)), self.width)
        self.rows = Grid(rows, self.features)
        self.weight = Grid(weight, self.units if transposed else self.features)
        self.spare_row = b.stack(4 * self.width)
        self.bands = b.ceil_div(self.units, self.band)
        self.strips = b.ceil_div(self.features, I64(self.width))

    def share(self, count: Value) -> list[Value]:
        """The start and the end of this thread's part of `count` items."""
        ends = self.work.first, self.work.stop
        return [self.b.udiv(self.b.mul(count, end), self.tasks) for end in ends]

    @contextmanager
    def share_with_tokens(self, count: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Loop over this thread's part of `count` items × tokens. Yields an item and its tokens."""
        b = self.b
        first, stop = self.share(b.mul(count, self.tokens))
        with b.loop(b.udiv(first, self.tokens), b.ceil_div(stop, self.tokens)) as item:
            origin = b.mul(item.index, self.tokens)
            start = b.sub(first, b.minimum(first, origin))
            yield item.index, start, b.minimum(b.sub(stop, origin), self.tokens)

    def select_panel(self, band: Value, strip: Value) -> None:
        """Make the panel of this band of units and strip of features the current one."""
        b = self.b
        self.segments = b.offset(self.starts, b.mul(band, self.tokens), I64)
        self.unit, self.feature = b.mul(band, self.band), b.times(strip, self.width)
        self.height = b.minimum(b.sub(self.units, self.unit), self.band)
        self.breadth = b.minimum(b.sub(self.features, self.feature), self.width)
        self.last_row = b.sub(self.height, I64(1))
        self.is_narrow = b.less(self.breadth, self.width)
        corner = (self.feature, self.unit) if self.transposed else (self.unit, self.feature)
        self.part = self.weight.part(b, *corner)
        with b.if_then(self.is_narrow, likely=False):
            panels.clear(b, self.spare_row, self.width)
            self.clear()

    def clear(self) -> None:
        panels.clear(self.b, self.panel.pointer, self.b.times(self.height, self.width))

    def pack(self) -> None:
        if self.transposed:
            sizes = self.breadth, self.height, self.lanes
            panels.transpose(self.b, self.part, self.panel, *sizes, along_rows=True)
        else:
            panels.copy(self.b, self.part, self.panel, self.height, self.breadth, self.lanes)

    def unpack(self) -> None:
        operands = self.b, self.panel, self.part, self.height, self.breadth, self.lanes
        if self.transposed:
            panels.transpose(*operands, along_rows=False)
        else:
            panels.copy(*operands)

    @contextmanager
    def each_token(self, first: Value, stop: Value, writes: bool = False) -> Iterator[Value]:
        """Loop over tokens. Yields the strip's address, or that of a padded copy if narrow."""
        b = self.b
        with b.loop(first, stop) as token:
            segment = b.offset(self.segments, token.index, I64)
            self.entries = [self._clamped(b.read(segment, end, I64), self.length) for end in (0, 1)]
            self.origin = b.add(b.mul(token.index, self.units), self.unit)
            row = Stream(self.rows.at(b, token.index, self.feature), F32, 1)
            spare = Stream(self.spare_row, F32, 1)
            row.prefetch(b, b.times(self.features, _TOKENS_AHEAD), self.width)
            with b.only_if(self.is_narrow, [row.pointer], likely=False) as place:
                row.copy_to(b, spare, self.breadth)
                place.carried = [spare.pointer]
            yield place.carried[0]
            if writes:
                with b.if_then(self.is_narrow, likely=False):
                    spare.copy_to(b, row, self.breadth)

    def panel_row(self, entry: Value) -> Value:
        b = self.b
        unit = b.sub(b.zext(b.read(self.positions, entry, I32), I64), self.origin)
        return self.panel.at(b, self._clamped(unit, self.last_row))

    def _clamped(self, index: Value, limit: Value) -> Value:
        """Keep an index in bounds, since a saved-tensor hook may have altered the pattern."""
        return self.b.invoke("llvm.umin.i64", I64, index, limit)

    def load(self, row: Value) -> list[Value]:
        return [self.b.read(row, at, F32, self.lanes) for at in range(0, self.width, self.lanes)]

    def store(self, vectors: list[Value], row: Value) -> None:
        for index, vector in enumerate(vectors):
            self.b.write(vector, row, index * self.lanes)

    def value(self, entry: Value) -> Value:
        return self.b.splat(self.b.read(self.values, entry, F32), self.lanes)


def per_token(work: Worker, lanes: int, transposed: bool) -> None:
    p, b = _Product(work, lanes, transposed), work.builder
    with p.share_with_tokens(p.strips) as (strip, first, stop), b.loop(0, p.bands) as band:
        p.select_panel(band.index, strip)
        p.pack()
        with p.each_token(first, stop, writes=True) as row:
            with b.loop(p.entries[0], p.entries[1], carried=p.load(row)) as entry:
                value = p.value(entry.index)
                terms = zip(p.load(p.panel_row(entry.index)), entry.carried, strict=True)
                entry.carried = [b.intrinsic("fma", value, *each) for each in terms]
            p.store(entry.carried, row)


def at_entries(work: Worker, lanes: int, transposed: bool) -> None:
    p, b = _Product(work, lanes, transposed), work.builder
    with p.share_with_tokens(p.bands) as (band, first, stop), b.loop(0, p.strips) as strip:
        p.select_panel(band, strip.index)
        p.pack()
        with p.each_token(first, stop) as row:
            features = p.load(row)
            with b.loop(*p.entries) as entry:
                pairs = list(zip(features, p.load(p.panel_row(entry.index)), strict=True))
                sums = [b.fmul(*pair) for pair in pairs[:2]]  # Two chains halve the latency.
                for pair in pairs[2:]:
                    sums = [sums[1], b.intrinsic("fma", *pair, sums[0])]
                total = reductions.finish(b, "row_sum", b.fadd(*sums))
                b.write(b.fadd(b.read(p.values, entry.index, F32, 1), total), p.values, entry.index)


def per_unit(work: Worker, lanes: int, transposed: bool) -> None:
    p, b = _Product(work, lanes, transposed), work.builder
    with b.loop(*p.share(b.mul(p.bands, p.strips))) as panel:
        p.select_panel(b.urem(panel.index, p.bands), b.udiv(panel.index, p.bands))
        p.clear()
        with p.each_token(0, p.tokens) as row:
            features = p.load(row)
            with b.loop(*p.entries) as entry:
                value, sums = p.value(entry.index), p.panel_row(entry.index)
                terms = zip(features, p.load(sums), strict=True)
                p.store([b.intrinsic("fma", value, *each) for each in terms], sums)
        p.unpack()
