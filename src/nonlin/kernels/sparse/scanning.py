"""The two kernels that find a pattern: `mark` flags and counts entries, `collect` lists them.

`collect` reads the masks that `mark` wrote, so it writes exactly as many entries as were counted.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from nonlin.kernels.cpu.builder import F32, F64, I1, I32, I64, POINTER, Value
from nonlin.kernels.cpu.tasks import Worker
from nonlin.kernels.sparse.blocking import MASK_BITS


class _Scan:
    """The arguments that both kernels start with, and the loops that both run."""

    def __init__(self, work: Worker) -> None:
        self.work, self.builder = work, work.builder
        self.step, self.tokens, self.units, self.band, self.stride = (
            work.next_word() for _ in range(5)
        )
        self.matrix, self.masks, self.starts = (work.next_word(POINTER) for _ in range(3))

    @contextmanager
    def segments(self) -> Iterator[None]:
        """Loop over this thread's tokens and each band. A band's units are `first` up to `stop`."""
        b = self.builder
        words = b.ceil_div(self.units, MASK_BITS)
        last = b.minimum(b.mul(self.work.stop, self.step), self.tokens)
        with b.loop(b.mul(self.work.first, self.step), last) as token:
            self.token = token.index
            self.row = b.offset(self.matrix, b.mul(token.index, self.stride), F32)
            self.row_masks = b.offset(self.masks, b.mul(token.index, words), I64)
            with b.loop(0, self.units, self.band) as band:
                self.first = band.index
                self.stop = b.minimum(b.add(band.index, self.band), self.units)
                self.segment = b.add(b.mul(b.udiv(band.index, self.band), self.tokens), token.index)
                yield

    def mask_at(self, unit: Value) -> Value:
        return self.builder.offset(self.row_masks, self.builder.udiv(unit, I64(MASK_BITS)), I64)


def mark(work: Worker, lanes: int) -> None:
    scan, b = _Scan(work), work.builder
    bounds = [b.fptrunc(work.next_word(F64), F32) for _ in range(2)]
    wide_bounds = [b.splat(bound, MASK_BITS) for bound in bounds]

    def is_active(value: Value, low: Value, high: Value) -> Value:
        return b.or_(b.fcmp_unordered("<", value, low), b.fcmp_unordered(">", value, high))

    def store_mask(mask: Value, unit: Value, count: Value) -> list[Value]:
        b.write(mask, scan.mask_at(unit))
        return [b.add(count, b.invoke("llvm.ctpop.i64", I64, mask))]

    with scan.segments():
        whole = b.and_(scan.stop, I64(-MASK_BITS))
        with b.loop(scan.first, whole, MASK_BITS, [I64(0)]) as words:
            flags = is_active(b.read(scan.row, words.index, F32, MASK_BITS), *wide_bounds)
            words.carried = store_mask(b.bitcast(flags, I64), words.index, *words.carried)
        with b.only_if(b.less(whole, scan.stop), words.carried) as rest:
            with b.loop(whole, scan.stop, 1, [I64(0)]) as each:
                flag = b.zext(is_active(b.read(scan.row, each.index, F32), *bounds), I64)
                each.carried = [b.or_(each.carried[0], b.shl(flag, b.sub(each.index, whole)))]
            rest.carried = store_mask(each.carried[0], whole, *rest.carried)
        b.write(rest.carried[0], scan.starts, b.add(scan.segment, I64(1)))


def collect(work: Worker, lanes: int) -> None:
    scan, b = _Scan(work), work.builder
    positions, values = work.next_word(POINTER), work.next_word(POINTER)
    with scan.segments():
        origin = b.mul(scan.token, scan.units)
        with b.loop(
            scan.first, scan.stop, MASK_BITS, [b.read(scan.starts, scan.segment, I64)]
        ) as words:
            mask = b.read(scan.mask_at(words.index), 0, I64)
            end = b.add(words.carried[0], b.invoke("llvm.ctpop.i64", I64, mask))
            with b.loop(words.carried[0], end, 1, [mask]) as entry:
                (left,) = entry.carried
                unit = b.add(words.index, b.invoke("llvm.cttz.i64", I64, left, I1(1)))
                b.write(b.trunc(b.add(origin, unit), I32), positions, entry.index)
                b.write(b.read(scan.row, unit, F32), values, entry.index)
                entry.carried = [b.and_(left, b.sub(left, I64(1)))]
            words.carried = [end]
