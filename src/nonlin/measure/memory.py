"""Tensor memory as torch's allocators see it.

Saved-tensor hooks would be simpler, but they change what is saved, and cannot see a peak.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.profiler import profile, record_function

type Mark = Callable[[], None]

_MARK = "nonlin: a phase ended"
_UNITS = {
    **{f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", start=1)},
    **{f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", start=1)},
}


@dataclass(frozen=True)
class MemoryUse:
    """Bytes allocated by a call: those still `held` when it returned, and the most at once."""

    held: int
    peak: int


def allocated[Result](
    call: Callable[[], Result],
    then: Callable[[Result], object] | None = None,
    device: str = "cpu",
) -> MemoryUse:
    """Measure `call()`, and `then(result)` after it. Tensors that existed before do not count.

    With a forward pass as `call` and its backward pass as `then`, `held` is the memory held for
    backward (the result included) and `peak` covers the whole step.
    """

    def run(mark: Mark) -> None:
        result = call()
        mark()
        if then is not None:
            then(result)

    first, second = allocated_in_phases(run, device)
    return MemoryUse(first.held, max(first.peak, second.peak))


def allocated_in_phases(run: Callable[[Mark], object], device: str = "cpu") -> list[MemoryUse]:
    """Measure `run(mark)`. A phase ends at each call of `mark()`, and the last when it returns."""
    return _cpu_phases(run) if device == "cpu" else _cuda_phases(run, device)


def _cuda_phases(run: Callable[[Mark], object], device: str) -> list[MemoryUse]:
    phases = []
    start = torch.cuda.memory_allocated(device)

    def mark() -> None:
        held, peak = torch.cuda.memory_allocated(device), torch.cuda.max_memory_allocated(device)
        phases.append(MemoryUse(held - start, peak - start))
        torch.cuda.reset_peak_memory_stats(device)

    torch.cuda.reset_peak_memory_stats(device)
    run(mark)
    mark()
    return phases


def _cpu_phases(run: Callable[[Mark], object]) -> list[MemoryUse]:
    def mark() -> None:
        with record_function(_MARK):
            pass

    # Below this level the profiler announces each start and stop on stderr.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with profile(profile_memory=True) as profiler:
        run(mark)
        mark()
    assert profiler.kineto_results is not None
    events = _flatten(profiler.kineto_results.experimental_event_tree())
    return list(_replay(sorted(events, key=lambda event: event.start_time_ns)))


def _flatten(events: Iterable[Any]) -> Iterator[Any]:
    for event in events:
        yield event
        yield from _flatten(event.children)


def _replay(events: Iterable[Any]) -> Iterator[MemoryUse]:
    # Blocks are followed by address, since the profiler also reports the release of older ones.
    blocks: dict[int, int] = {}
    total = peak = 0
    for event in events:
        if event.name == _MARK:
            yield MemoryUse(total, peak)
            peak = total
        elif event.name == "[memory]":
            address, size = event.extra_fields.ptr, event.extra_fields.alloc_size
            total -= blocks.pop(address, 0)
            if size > 0:
                blocks[address] = size
                total += size
            peak = max(peak, total)


def parse_bytes(text: str) -> int:
    """Read "8GiB", "1.5 GB" or "512MiB"."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([a-z]+)", text.strip().lower())
    if match is None or match[2] not in _UNITS or not float(match[1]):
        raise ValueError(f"an amount of memory looks like 8GiB, 24GB or 512MiB, but got {text!r}")
    return int(float(match[1]) * _UNITS[match[2]])


def format_bytes(count: float) -> str:
    """A size in the unit that suits it: "512 B", "1.5 KiB", "654.0 MiB"."""
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.{2 if unit == 'GiB' else 1}f} {unit}"
    return f"{count:.0f} B"
