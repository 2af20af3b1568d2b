"""Moving vectors between memory, in any dtype and with any step, and float32 registers."""

from dataclasses import dataclass

import torch
from llvmlite import ir

from nonlin.kernels.cpu.builder import F16, F32, F64, I16, I32, Builder, Value, filled, retyped

ELEMENTS = {torch.float32: F32, torch.float16: F16, torch.bfloat16: I16, torch.float64: F64}


def widen(builder: Builder, stored: Value) -> Value:
    element, lanes = stored.type.element, stored.type.count
    if element == I16:
        pattern = builder.shl(builder.zext(stored, retyped(stored, I32)), filled(I32, lanes, 16))
        return builder.bitcast(pattern, retyped(stored, F32))
    convert = builder.fptrunc if element == F64 else builder.fpext
    return convert(stored, retyped(stored, F32))


def narrow(builder: Builder, value: Value, element: ir.Type, any_nan: bool = True) -> Value:
    """Round to the nearest, ties to even.

    A NaN with its low bits set could carry into the sign of a bfloat16. Without `any_nan`, every
    NaN came from a bfloat16 or from arithmetic, and has none set.
    """
    if element != I16:
        convert = builder.fpext if element == F64 else builder.fptrunc
        return convert(value, retyped(value, element))

    def each(number: int) -> Value:
        return filled(I32, value.type.count, number)

    # LLVM's own conversion to bfloat calls a function that may not exist.
    pattern = builder.bitcast(value, retyped(value, I32))
    odd = builder.and_(builder.lshr(pattern, each(16)), each(1))
    rounded = builder.lshr(builder.add(builder.add(pattern, each(0x7FFF)), odd), each(16))
    if any_nan:
        rounded = builder.select(builder.fcmp_unordered("uno", value, value), each(0x7FC0), rounded)
    return builder.trunc(rounded, retyped(value, I16))


@dataclass(frozen=True)
class Stream:
    """An operand's elements along a row, `step` apart. The step is an int if it is known."""

    pointer: Value
    element: ir.Type
    step: Value

    def load(self, builder: Builder, column: Value, lanes: int) -> Value:
        start = builder.offset(self.pointer, builder.times(column, self.step), self.element)
        if self.step == 1:
            stored = builder.read(start, 0, self.element, lanes)
        elif self.step == 2 and lanes > 1:
            # The second vector starts one early, so that it ends on the last element wanted.
            first, second = (builder.read(start, at, self.element, lanes) for at in (0, lanes - 1))
            wanted = [*range(0, lanes, 2), *range(lanes + 1, 2 * lanes, 2)]
            stored = builder.pick(wanted, first, second)
        else:
            stored = ir.VectorType(self.element, lanes)(None)
            for lane in range(lanes):
                one = builder.read(start, builder.times(lane, self.step), self.element)
                stored = builder.insert_element(stored, one, I32(lane))
        return widen(builder, stored)

    def store(self, builder: Builder, column: Value, value: Value, any_nan: bool = True) -> None:
        start = builder.offset(self.pointer, builder.times(column, self.step), self.element)
        stored = narrow(builder, value, self.element, any_nan)
        if self.step == 1:
            builder.write(stored, start)
            return
        for lane in range(value.type.count):
            one = builder.extract_element(stored, I32(lane))
            builder.write(one, start, builder.times(lane, self.step))

    def from_column(self, builder: Builder, column: Value) -> "Stream":
        start = builder.offset(self.pointer, builder.times(column, self.step), self.element)
        return Stream(start, self.element, self.step)

    def copy_to(self, builder: Builder, other: "Stream", count: Value) -> None:
        if self.step == 1 and other.step == 1:
            size = builder.times(count, size_of(self.element))
            arguments = other.pointer, self.pointer, size, ir.IntType(1)(0)
            builder.invoke("llvm.memcpy.p0.p0.i64", ir.VoidType(), *arguments)
            return
        with builder.loop(0, count) as each:
            one = builder.read(self.pointer, builder.times(each.index, self.step), self.element)
            builder.write(one, other.pointer, builder.times(each.index, other.step))


def size_of(element: ir.Type) -> int:
    return next(dtype.itemsize for dtype, known in ELEMENTS.items() if known == element)
