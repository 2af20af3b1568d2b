"""Tensor memory as torch's CPU allocator sees it.

Saved-tensor hooks would be simpler, but they change what is saved, and cannot see a peak.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from torch.autograd.profiler import profile, record_function

Result = TypeVar("Result")

_RETURNED = "nonlin: the measured call returned"


@dataclass(frozen=True)
class MemoryUse:
    """Bytes allocated by a call: those still `held` when it returned, and the most at once."""

    held: int
    peak: int


def allocated(
    call: Callable[[], Result], then: Callable[[Result], object] | None = None
) -> MemoryUse:
    """Measure `call()`, and `then(result)` after it. Tensors that existed before do not count.

    With a forward pass as `call` and its backward pass as `then`, `held` is the memory held for
    backward (the result included) and `peak` covers the whole step.
    """
    # Below this level the profiler announces each start and stop on stderr.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with profile(profile_memory=True) as profiler:
        result = call()
        with record_function(_RETURNED):
            if then is not None:
                then(result)
    assert profiler.kineto_results is not None
    events = _flatten(profiler.kineto_results.experimental_event_tree())
    return _replay(sorted(events, key=lambda event: event.start_time_ns))


def _flatten(events: Iterable[Any]) -> Iterator[Any]:
    for event in events:
        yield event
        yield from _flatten(event.children)


def _replay(events: Iterable[Any]) -> MemoryUse:
    # Blocks are followed by address, since the profiler also reports the release of older ones.
    blocks: dict[int, int] = {}
    total = held = peak = 0
    for event in events:
        if event.name == _RETURNED:
            held = total
        elif event.name == "[memory]":
            address, size = event.extra_fields.ptr, event.extra_fields.alloc_size
            total -= blocks.pop(address, 0)
            if size > 0:
                blocks[address] = size
                total += size
            peak = max(peak, total)
    return MemoryUse(held, peak)


def format_bytes(count: float) -> str:
    """A size in the unit that suits it: "512 B", "1.5 KiB", "654.0 MiB"."""
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.{2 if unit == 'GiB' else 1}f} {unit}"
    return f"{count:.0f} B"
