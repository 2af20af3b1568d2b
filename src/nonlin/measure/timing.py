"""Timing several callables against each other on a machine whose speed drifts."""

import math
import random
import statistics
import timeit
from collections.abc import Callable, Mapping
from time import perf_counter, sleep

import torch

# Quick calls are timed in batches of about this length, far above the clock's own cost.
_BATCH_SECONDS = 1e-3
# A call shorter than this feels what ran before it: cold caches, or threads gone to sleep.
_SENSITIVE_SECONDS = 5e-3


def interleaved[Name](
    calls: Mapping[Name, Callable[[], object]],
    seconds: float = 1.0,
    min_rounds: int = 5,
    rest: float = 0.0,
    warm_up: bool = True,
) -> dict[Name, float]:
    """The median seconds that one call of each callable takes.

    After a `warm_up` they take turns, in a new order each round, so that drift and each one's
    after-effects fall on all alike. Rounds go on for `seconds` in all, and at least `min_rounds`
    times. A callable that works asynchronously must wait for its own result.

    `rest` is a pause before each turn, in which the last one's idle threads can stop spinning.
    """
    if not 0 <= seconds < math.inf:
        raise ValueError(f"seconds must be finite and not negative, got {seconds}")
    samplers = {name: _Sampler(call, warm_up) for name, call in calls.items()}
    order = list(samplers.values())
    shuffle = random.Random(0).shuffle
    deadline = perf_counter() + seconds
    rounds = 0
    while rounds < min_rounds or perf_counter() < deadline:
        shuffle(order)
        for sampler in order:
            if rest:
                sleep(rest)
                sampler.call()
            sampler.sample()
        rounds += 1
    return {name: statistics.median(sampler.times) for name, sampler in samplers.items()}


def synchronised(call: Callable[[], object], device: str) -> Callable[[], object]:
    """The call, made to wait for the device's work."""

    def call_and_wait() -> None:
        call()
        torch.cuda.synchronize(device)

    return call if device == "cpu" else call_and_wait


class _Sampler:
    """One callable, and its times so far."""

    def __init__(self, call: Callable[[], object], warm_up: bool) -> None:
        self.call = call
        self.timer = timeit.Timer(call, timer=perf_counter)
        self.times: list[float] = []
        self.latest = _SENSITIVE_SECONDS
        if warm_up:
            # The first call pays for compiling and loading, and says nothing of the later ones.
            call()
            self.latest = self.timer.timeit(1)

    def sample(self) -> None:
        if self.latest < _SENSITIVE_SECONDS:
            self.call()
        batch = math.ceil(_BATCH_SECONDS / max(self.latest, 1e-7))
        self.latest = self.timer.timeit(batch) / batch
        self.times.append(self.latest)


def format_seconds(seconds: float) -> str:
    """A duration to three figures, in the unit that suits it: "12.3 µs", "1.50 s"."""
    rounded = float(f"{seconds:.3g}")
    units = {"s": 1.0, "ms": 1e-3, "µs": 1e-6}
    unit = next((name for name, length in units.items() if rounded >= length), "µs")
    value = rounded / units[unit]
    decimals = 0 if value >= 99.95 else 1 if value >= 9.995 else 2
    return f"{value:.{decimals}f} {unit}"
