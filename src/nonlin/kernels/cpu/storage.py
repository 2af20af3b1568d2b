"""Loading and storing float32 vectors, for memory of any dtype and stride."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from llvmlite import ir

from nonlin.kernels.cpu.builder import (
    F16,
    F32,
    F64,
    I1,
    I16,
    I32,
    VOID,
    Builder,
    Value,
    filled,
    retyped,
    word,
)

ELEMENTS = {torch.float32: F32, torch.float16: F16, torch.bfloat16: I16, torch.float64: F64}
_CACHE_LINE = 64


def widen(builder: Builder, stored: Value) -> Value:
    element, lanes = stored.type.element, stored.type.count
    if element == I16:
        pattern = builder.shl(builder.zext(stored, retyped(stored, I32)), filled(I32, lanes, 16))
        return builder.bitcast(pattern, retyped(stored, F32))
    convert = builder.fptrunc if element == F64 else builder.fpext
    return convert(stored, retyped(stored, F32))


class Rounding(NamedTuple):
    """The special cases that a conversion to bfloat16 must handle. Each costs instructions."""

    ties_to_even: bool = True
    # A NaN with low bits set could carry into the sign. A NaN from a bfloat16 has none set.
    any_nan: bool = True


EXACT = Rounding()


def narrow(builder: Builder, value: Value, element: ir.Type, rounding: Rounding = EXACT) -> Value:
    """Round to the nearest number of another type."""
    if element != I16:
        convert = builder.fpext if element == F64 else builder.fptrunc
        return convert(value, retyped(value, element))
    high = builder.lshr(_rounded_bits(builder, value, rounding), filled(I32, value.type.count, 16))
    return builder.trunc(high, retyped(value, I16))


def _rounded_bits(builder: Builder, value: Value, rounding: Rounding) -> Value:
    """Integers whose high halves are bfloat16s. LLVM's own conversion needs a library."""

    def each(number: int) -> Value:
        return filled(I32, value.type.count, number)

    pattern = builder.bitcast(value, retyped(value, I32))
    if rounding.ties_to_even:
        odd = builder.and_(builder.lshr(pattern, each(16)), each(1))
        rounded = builder.add(builder.add(pattern, each(0x7FFF)), odd)
    else:
        rounded = builder.add(pattern, each(0x8000))
    if rounding.any_nan:
        is_nan = builder.fcmp_unordered("uno", value, value)
        return builder.select(is_nan, each(0x7FC0_0000), rounded)
    return rounded


@dataclass(frozen=True)
class Stream:
    """An operand's elements along a row, `step` apart. `step` is an int if it is a constant."""

    pointer: Value
    element: ir.Type
    step: Value

    def load(self, builder: Builder, column: Value, lanes: int) -> Value:
        start = builder.offset(self.pointer, builder.times(column, self.step), self.element)
        if self.step == 1:
            stored = builder.read(start, 0, self.element, lanes)
        elif self.step == 2 and lanes > 1:
            # The second vector starts one early, so that it ends on the last element needed.
            first, second = (builder.read(start, at, self.element, lanes) for at in (0, lanes - 1))
            order = [*range(0, lanes, 2), *range(lanes + 1, 2 * lanes, 2)]
            stored = builder.shuffle(order, first, second)
        else:
            stored = ir.VectorType(self.element, lanes)(None)
            for lane in range(lanes):
                one = builder.read(start, builder.times(lane, self.step), self.element)
                stored = builder.insert_element(stored, one, I32(lane))
        return widen(builder, stored)

    def store(
        self, builder: Builder, column: Value, value: Value, rounding: Rounding = EXACT
    ) -> None:
        start = builder.offset(self.pointer, builder.times(column, self.step), self.element)
        stored = narrow(builder, value, self.element, rounding)
        if self.step == 1:
            builder.write(stored, start)
            return
        for lane in range(value.type.count):
            one = builder.extract_element(stored, I32(lane))
            builder.write(one, start, builder.times(lane, self.step))

    @property
    def has_pairs(self) -> bool:
        """Whether each 32-bit word holds two adjacent bfloat16s, which shifts split and join."""
        return self.element == I16 and self.step == 1

    def load_pairs(self, builder: Builder, column: Value, lanes: int) -> list[Value]:
        """The even columns and the odd ones."""
        words = builder.read(builder.offset(self.pointer, column, I16), 0, I32, lanes)
        even = builder.shl(words, filled(I32, lanes, 16))
        odd = builder.and_(words, filled(I32, lanes, -0x1_0000))
        return [builder.bitcast(half, retyped(half, F32)) for half in (even, odd)]

    def store_pairs(
        self, builder: Builder, column: Value, even: Value, odd: Value, rounding: Rounding
    ) -> None:
        lanes = even.type.count
        low, high = (_rounded_bits(builder, half, rounding) for half in (even, odd))
        low = builder.lshr(low, filled(I32, lanes, 16))
        halves = (builder.bitcast(each, ir.VectorType(I16, 2 * lanes)) for each in (low, high))
        order = [lane + lane % 2 * 2 * lanes for lane in range(2 * lanes)]
        builder.write(builder.shuffle(order, *halves), self.pointer, column)

    def prefetch(self, builder: Builder, column: Value, count: int) -> None:
        """Prefetch the cache lines of `count` columns."""
        if self.step != 1:
            return
        for ahead in range(0, count, _CACHE_LINE // size_of(self.element)):
            address = builder.offset(self.pointer, builder.add(column, word(ahead)), self.element)
            builder.prefetch(address)

    def from_column(self, builder: Builder, column: Value) -> "Stream":
        start = builder.offset(self.pointer, builder.times(column, self.step), self.element)
        return Stream(start, self.element, self.step)

    def copy_to(self, builder: Builder, other: "Stream", count: Value) -> None:
        if self.step == 1 and other.step == 1:
            size = builder.times(count, size_of(self.element))
            arguments = other.pointer, self.pointer, size, I1(0)
            builder.invoke("llvm.memcpy.p0.p0.i64", VOID, *arguments)
            return
        with builder.loop(0, count) as each:
            one = builder.read(self.pointer, builder.times(each.index, self.step), self.element)
            builder.write(one, other.pointer, builder.times(each.index, other.step))


def size_of(element: ir.Type) -> int:
    return next(dtype.itemsize for dtype, known in ELEMENTS.items() if known == element)
