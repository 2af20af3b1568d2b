"""Cases that time workloads over every pass, size, dtype and thread count."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from nonlin.bench.suite import Case, Labels, Options
from nonlin.bench.workloads import Workload
from nonlin.measure.timing import interleaved

Calls = dict[str, Callable[[], object]]

# glibc's largest threshold for taking a block straight from the system is 32 MiB.
_LARGE_BLOCK_BYTES = 31 * 2**20


@dataclass(frozen=True)
class Point:
    """One combination of a grid's choices."""

    workload: Workload
    dtype: torch.dtype
    threads: int
    backward: bool
    size: int

    @property
    def labels(self) -> Labels:
        return {
            "function": self.workload.name,
            "dtype": str(self.dtype).removeprefix("torch."),
            "threads": self.threads,
            "pass": "fwd+bwd" if self.backward else "fwd",
            "size": self.size,
        }


@dataclass(frozen=True)
class Grid:
    """A suite's cases. `contenders` gives the calls that compete at each point."""

    workloads: Sequence[Workload]
    contenders: Callable[[Point, Options], Calls]
    sizes: Sequence[int] = (2**16, 2**20, 2**24)
    dtypes: Sequence[str] = ("float32",)
    backward: Sequence[bool] = (False, True)

    def __call__(self, options: Options) -> list[Case]:
        # What torch.compile must compile anew for varies slowest.
        choices = itertools.product(
            [each for each in self.workloads if each.name in (options.functions or [each.name])],
            [getattr(torch, name) for name in options.dtypes or self.dtypes],
            options.threads or [torch.get_num_threads()],
            self.backward,
            options.sizes or self.sizes,
        )
        return [
            Case(point.labels, functools.partial(self._measure, point, options))
            for point in itertools.starmap(Point, choices)
        ]

    def _measure(self, point: Point, options: Options) -> dict[str, float]:
        settle_allocator()
        with using_threads(point.threads):
            return interleaved(self.contenders(point, options), seconds=options.seconds)


def settle_allocator() -> None:
    """Put malloc in the state it has in any real workload, whichever cases ran before.

    Until a large block has been freed, glibc hands middling ones back to the system at once. Each
    call then pays for page faults, and most of all a contender with many temporaries.
    """
    torch.empty(_LARGE_BLOCK_BYTES, dtype=torch.uint8)


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
