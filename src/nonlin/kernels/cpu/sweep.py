"""A loop along a row in whole vectors, whose last few elements go through the same code.

The loop runs twice: over the row itself, then over stack buffers that hold the remainder. So no
result depends on its position, nothing is touched out of bounds, and the body is compiled once.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from nonlin.kernels.cpu.builder import I32, Builder, Value, word
from nonlin.kernels.cpu.storage import Stream, size_of


@dataclass
class Round:
    """One round of a sweep. Streams are in the order given, and are addressed by `column`."""

    streams: list[Stream]
    column: Value
    # The column in the row itself, and how many of the round's elements are real.
    true_column: Value
    valid: Value
    carried: list[Value]


@contextmanager
def sweep(
    builder: Builder,
    count: Value,
    width: int,
    streams: Sequence[tuple[Stream, str]],
    carried: Sequence[Value] = (),
) -> Iterator[Round]:
    """Loop over `count` columns, `width` at a time. Each stream has a mode: "r", "w" or "rw"."""
    remainder = builder.urem(count, word(width))
    whole = builder.sub(count, remainder)
    buffers = [_buffer(builder, stream, width) for stream, _ in streams]
    phases = builder.select(builder.less(0, remainder), word(2), word(1))

    with builder.loop(0, phases, carried=carried) as phase:
        is_last = builder.less(0, phase.index)
        with builder.if_then(is_last):
            for (stream, mode), buffer in zip(streams, buffers, strict=True):
                if "r" in mode:
                    stream.from_column(builder, whole).copy_to(builder, buffer, remainder)

        def either(last: Value, first: Value) -> Value:
            return first if last is first else builder.select(is_last, word(last), word(first))

        current = [
            Stream(either(b.pointer, s.pointer), s.element, either(b.step, s.step))
            for (s, _), b in zip(streams, buffers, strict=True)
        ]
        start, valid = either(whole, 0), builder.trunc(either(remainder, width), I32)
        with builder.loop(0, either(width, whole), width, phase.carried) as inner:
            now = Round(current, inner.index, builder.add(start, inner.index), valid, inner.carried)
            yield now
            inner.carried = now.carried
        phase.carried = inner.carried

        with builder.if_then(is_last):
            for (stream, mode), buffer in zip(streams, buffers, strict=True):
                if "w" in mode:
                    buffer.copy_to(builder, stream.from_column(builder, whole), remainder)
    now.carried = phase.carried


def _buffer(builder: Builder, stream: Stream, width: int) -> Stream:
    step = stream.step if isinstance(stream.step, int) else 1
    return Stream(builder.stack(width * step * size_of(stream.element)), stream.element, step)
