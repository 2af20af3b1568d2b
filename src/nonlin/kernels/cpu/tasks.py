"""The entry point of every CPU kernel, which distributes numbered tasks over torch's threads.

A kernel's only argument is a block of 64-bit words. The first is the number of tasks. The second is
the grain size: the fewest tasks for one thread, or 0 to stay on the calling thread.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from llvmlite import ir

from nonlin.kernels.cpu.builder import I32, I64, POINTER, VOID, Builder, Value
from nonlin.kernels.cpu.target import Target

_FLUSH_BITS_X86 = 0x8040  # Flush-to-zero and denormals-are-zero, in MXCSR.
_FLUSH_BIT_ARM = 1 << 24  # FZ, in FPCR.


@dataclass
class Worker:
    """A function being built that runs the tasks from `first` up to `stop`."""

    builder: Builder
    first: Value
    stop: Value
    block: Value

    def __post_init__(self) -> None:
        self._positions = itertools.count(2)

    def next_word(self, kind: ir.Type = I64) -> Value:
        return self.builder.read(self.next_address(), 0, kind)

    def next_address(self) -> Value:
        return self.builder.offset(self.block, next(self._positions), I64)


@contextmanager
def worker(module: ir.Module, target: Target, flushes: bool) -> Iterator[Worker]:
    """Build the module's `work` function in the `with` block. `entry` is added afterwards."""
    builder = Builder(module, "unflushed_work" if flushes else "work", [I64, I64, POINTER])
    yield Worker(builder, *builder.function.args)
    builder.ret_void()
    _entry(module, _flushing(module, target, builder.function) if flushes else builder.function)


def _entry(module: ir.Module, work: ir.Function) -> None:
    builder = Builder(module, "entry", [POINTER])
    (block,) = builder.function.args
    tasks, grain = (builder.read(block, position, I64) for position in (0, 1))
    with builder.if_else(builder.less(0, grain)) as (shared, alone):
        with shared:
            builder.invoke("torch_parallel_for", I32, I64(0), tasks, grain, work, block)
        with alone:
            builder.call(work, [I64(0), tasks, block])
    builder.ret_void()


def _flushing(module: ir.Module, target: Target, work: ir.Function) -> ir.Function:
    """Wrap `work` so that its thread flushes subnormals to zero while it runs."""
    builder = Builder(module, "work", [I64, I64, POINTER])
    if target.is_x86:
        memory = builder.stack(4)
        builder.invoke("llvm.x86.sse.stmxcsr", VOID, memory)
        mode, flush = builder.read(memory, 0, I32), I32(_FLUSH_BITS_X86)
    else:
        mode, flush = builder.invoke("llvm.aarch64.get.fpcr", I64), I64(_FLUSH_BIT_ARM)

    def set_mode(value: Value) -> None:
        if target.is_x86:
            builder.write(value, memory)
            builder.invoke("llvm.x86.sse.ldmxcsr", VOID, memory)
        else:
            builder.invoke("llvm.aarch64.set.fpcr", VOID, value)

    set_mode(builder.or_(mode, flush))
    builder.call(work, builder.function.args)
    set_mode(mode)
    builder.ret_void()
    return builder.function
