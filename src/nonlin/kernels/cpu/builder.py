"""llvmlite's builder, with loops and the few other conveniences that kernels need."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from nonlin.kernels.expansions.elements import single

VOID = ir.VoidType()
I1, I8, I16, I32, I64 = (ir.IntType(width) for width in (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
POINTER = ir.PointerType()

type Value = Any  # llvmlite has no type annotations.


@dataclass
class Loop:
    """`carried` has the loop-carried values. The body replaces them for the next iteration."""

    index: Value
    carried: list[Value]


class Builder(ir.IRBuilder):
    """Builds one function. The methods added here accept a Python int for a 64-bit integer."""

    def __init__(self, module: ir.Module, name: str, arguments: Sequence[ir.Type]) -> None:
        function = ir.Function(module, ir.FunctionType(VOID, arguments), name)
        function.attributes.add("nounwind")
        super().__init__(function.append_basic_block())

    @contextmanager
    def loop(
        self, start: Value, stop: Value, step: Value = 1, carried: Sequence[Value] = ()
    ) -> Iterator[Loop]:
        """A counted loop. Afterwards `carried` holds the values from the last iteration."""
        start, stop, step = map(word, (start, stop, step))
        before, body, after = self.block, self.append_basic_block(), self.append_basic_block()
        self.cbranch(self.less(start, stop), body, after)
        self.position_at_end(body)
        initial = [start, *carried]
        headers = [self.phi(value.type) for value in initial]
        loop = Loop(headers[0], headers[1:])
        yield loop
        final, last = [self.add(loop.index, step), *loop.carried], self.block
        self.cbranch(self.less(final[0], stop), body, after)
        self.position_at_end(after)
        ends = [self.phi(value.type) for value in initial]
        for phis in (headers, ends):
            for phi, first, later in zip(phis, initial, final, strict=True):
                phi.add_incoming(first, before)
                phi.add_incoming(later, last)
        loop.carried = ends[1:]

    @contextmanager
    def only_if(
        self, condition: Value, carried: Sequence[Value], likely: bool | None = None
    ) -> Iterator[Loop]:
        """A block that replaces the `carried` values where the condition holds."""
        before, block = self.block, Loop(None, list(carried))
        with self.if_then(condition, likely):
            yield block
            last = self.block
        phis = [self.phi(value.type) for value in carried]
        for phi, first, later in zip(phis, carried, block.carried, strict=True):
            phi.add_incoming(first, before)
            phi.add_incoming(later, last)
        block.carried = phis

    def less(self, a: Value, b: Value) -> Value:
        return self.icmp_signed("<", word(a), word(b))

    def minimum(self, a: Value, b: Value) -> Value:
        return self.select(self.less(a, b), word(a), word(b))

    def times(self, a: Value, b: Value) -> Value:
        return self.mul(word(a), word(b))

    def ceil_div(self, total: Value, size: Value) -> Value:
        return self.udiv(self.add(word(total), self.sub(word(size), I64(1))), word(size))

    def prefetch(self, address: Value, level: int = 1) -> None:
        """Prefetch a line into this cache level. An address out of bounds is harmless."""
        self.invoke("llvm.prefetch.p0", VOID, address, I32(0), I32(4 - level), I32(1))

    def offset(self, pointer: Value, index: Value, element: ir.Type) -> Value:
        return self.gep(pointer, [word(index)], source_etype=element)

    def read(self, pointer: Value, index: Value, element: ir.Type, lanes: int = 0) -> Value:
        """One element at `index` or, with `lanes`, a vector that starts there."""
        kind = ir.VectorType(element, lanes) if lanes else element
        return self.load(self.offset(pointer, index, element), typ=kind, align=1)

    def write(self, value: Value, pointer: Value, index: Value = 0) -> None:
        element = getattr(value.type, "element", value.type)
        self.store(value, self.offset(pointer, index, element), align=1)

    def stack(self, size: int) -> Value:
        """Allocate `size` bytes on the stack, for the whole call of the function."""
        with self.goto_block(self.function.entry_basic_block):
            self.position_at_start(self.block)
            memory = self.alloca(I8, size=I32(size))
            memory.align, memory.type = 64, POINTER
        return memory

    def invoke(self, name: str, result: ir.Type, *arguments: Value) -> Value:
        """Call an intrinsic or an external function, declaring it at first use."""
        if name not in self.module.globals:
            signature = ir.FunctionType(result, [argument.type for argument in arguments])
            ir.Function(self.module, signature, name)
        return self.call(self.module.globals[name], arguments)

    def intrinsic(self, name: str, *arguments: Value) -> Value:
        """An LLVM intrinsic on float32 vectors."""
        kind = arguments[0].type
        return self.invoke(f"llvm.{name}.v{kind.count}f32", kind, *arguments)

    def shuffle(self, lanes: Sequence[int], a: Value, b: Value = None) -> Value:
        """A vector of the given lanes of `a` and `b`, numbered as if the two were concatenated."""
        return self.shuffle_vector(a, a if b is None else b, indices(lanes))

    def splat(self, scalar: Value, lanes: int) -> Value:
        """Broadcast a scalar, or a vector of one element, to every lane."""
        if not isinstance(scalar.type, ir.VectorType):
            scalar = self.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, I32(0))
        return self.shuffle([0] * lanes, scalar)


def word(value: Value) -> Value:
    return I64(value) if isinstance(value, int) else value


def indices(numbers: Sequence[int]) -> Value:
    return ir.VectorType(I32, len(numbers))([I32(number) for number in numbers])


def filled(element: ir.Type, lanes: int, number: float) -> Value:
    """A constant vector with `number` in every lane."""
    text = number if element != F32 else "0x" + struct.pack(">d", single(number)).hex()
    vector = ir.FormattedConstant(element, f"splat ({element} {text})")
    # Set afterwards, or llvmlite would list every lane.
    vector.type = ir.VectorType(element, lanes)
    return vector


def retyped(vector: Value, element: ir.Type) -> ir.Type:
    """The vector type with the same number of lanes and another element type."""
    return ir.VectorType(element, vector.type.count)
