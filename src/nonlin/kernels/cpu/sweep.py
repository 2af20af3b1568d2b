"""A loop along a row in whole groups of vectors, whose remainder goes through the same code.

Where a row may leave a remainder, the loop runs twice: over the whole groups, and then for one more
round. That round overlaps the one before it if repeating elements is harmless, and otherwise works
on copies on the stack. So no result depends on its position, nothing is touched out of bounds, and
the body is compiled once.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from nonlin.kernels.cpu import reductions
from nonlin.kernels.cpu.builder import I32, Builder, Value, word
from nonlin.kernels.cpu.group import Group
from nonlin.kernels.cpu.storage import Stream, size_of

# Takes a group, the streams to address with it, and its first column in the row. Returns the
# vectors of each reduction's term.
type Body = Callable[[Group, list[Stream], Value], list[list[Value]]]


class LoopShape(NamedTuple):
    lanes: int
    vectors: int
    # Whether every row is a whole number of groups, so that no code for a remainder is needed.
    divides: bool


def sweep(
    builder: Builder,
    count: Value,
    shape: LoopShape,
    streams: Sequence[tuple[Stream, str]],
    reduced: Sequence[str],
    body: Body,
) -> list[Value]:
    """Run `body` over `count` columns, and return the result of each of the `reduced` operations.

    Each stream comes with its mode: "r", "w" or "rw".
    """
    width = shape.lanes * shape.vectors
    ops = [op for op in reduced for _ in range(shape.vectors)]

    def rounds(current: list[Stream], start: Value, stop: Value) -> tuple[list[Value], Group]:
        fresh = [reductions.neutral(op, shape.lanes) for op in ops]
        with builder.loop(0, stop, width, fresh) as loop:
            group = Group(builder, loop.index, shape.lanes, shape.vectors, current)
            terms = itertools.chain(*body(group, current, builder.add(word(start), loop.index)))
            loop.carried = [
                reductions.combine(builder, *each)
                for each in zip(ops, loop.carried, terms, strict=True)
            ]
        return loop.carried, group

    def gathered(results: list[Value], totals: list[Value]) -> list[Value]:
        results = list(results)
        for index, (op, total) in enumerate(zip(ops, totals, strict=True)):
            which = index // shape.vectors
            results[which] = reductions.combine(builder, op, results[which], total)
        return results

    neutral = [reductions.neutral(op, shape.lanes) for op in reduced]
    if shape.divides:
        totals, _ = rounds([stream for stream, _ in streams], 0, count)
        return _across_lanes(builder, reduced, gathered(neutral, totals))

    remainder = builder.urem(count, word(width))
    whole = builder.sub(count, remainder)
    buffers = [_buffer(builder, stream, width) for stream, _ in streams]
    overlaps = _may_overlap(builder, streams, builder.less(0, whole))
    phases = builder.select(builder.less(0, remainder), word(2), word(1))

    with builder.loop(0, phases, carried=neutral) as phase:
        is_last = builder.less(0, phase.index)
        is_copied = builder.and_(is_last, builder.not_(overlaps))
        with builder.if_then(is_copied, likely=False):
            for (stream, mode), buffer in zip(streams, buffers, strict=True):
                if "r" in mode:
                    stream.from_column(builder, whole).copy_to(builder, buffer, remainder)

        def choose(condition: Value, a: Value, b: Value) -> Value:
            return a if a is b else builder.select(condition, word(a), word(b))

        start = choose(is_last, choose(overlaps, builder.sub(count, word(width)), whole), 0)
        current = [
            Stream(
                choose(is_copied, buffer.pointer, stream.from_column(builder, start).pointer),
                stream.element,
                choose(is_copied, buffer.step, stream.step),
            )
            for (stream, _), buffer in zip(streams, buffers, strict=True)
        ]
        totals, group = rounds(current, start, choose(is_last, width, whole))

        # Of the last round, only the lanes that lie in the remainder count.
        with builder.only_if(is_last, totals) as last:
            low, high = (builder.trunc(builder.sub(end, start), I32) for end in (whole, count))
            last.carried = [
                reductions.within(builder, op, total, places, low, high)
                for op, total, places in zip(ops, last.carried, itertools.cycle(group.places()))
            ]
        phase.carried = gathered(phase.carried, last.carried)

        with builder.if_then(is_copied, likely=False):
            for (stream, mode), buffer in zip(streams, buffers, strict=True):
                if "w" in mode:
                    buffer.copy_to(builder, stream.from_column(builder, whole), remainder)
    return _across_lanes(builder, reduced, phase.carried)


def _across_lanes(builder: Builder, reduced: Sequence[str], totals: list[Value]) -> list[Value]:
    return [reductions.finish(builder, *each) for each in zip(reduced, totals, strict=True)]


def _may_overlap(builder: Builder, streams: Sequence[tuple[Stream, str]], is_long: Value) -> Value:
    """Whether no stream reads what the sweep has written, as one does in place."""
    read = [stream.pointer for stream, mode in streams if "r" in mode]
    written = [stream.pointer for stream, mode in streams if "w" in mode]
    for source, target in itertools.product(read, written):
        is_long = builder.and_(is_long, builder.icmp_unsigned("!=", source, target))
    return is_long


def _buffer(builder: Builder, stream: Stream, width: int) -> Stream:
    step = stream.step if isinstance(stream.step, int) else 1
    return Stream(builder.stack(width * step * size_of(stream.element)), stream.element, step)
