"""Estimating the largest batch that trains with AdamW in a given memory, from two small batches.

With a small batch, memory peaks at the end of backward, when all gradients exist. With a large one
it peaks at the start. So the overall peak is not linear in the batch size, but the peak of each
short phase of the step nearly is.
"""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass

from nonlin.measure.memory import Mark, allocated_in_phases
from nonlin.workloads.runner import Runner

# Even within a phase the peak can move: distilgpt2's grows this much faster beyond a batch of 2.
_GROWTH_MARGIN = 1.05


@dataclass(frozen=True)
class Capacity:
    """The largest batch of each model, which is 0 if not even one sample fits."""

    memory_bytes: int
    weights_bytes: int
    optimiser_bytes: int
    measured_batches: tuple[int, int]
    largest_batch: dict[str, int]


def estimate_capacity(
    runners: Mapping[str, Runner], memory: int, batch: int, device: str = "cpu"
) -> Capacity:
    """Extrapolate from steps of `batch` and 2 · `batch` samples. The runners have equal weights."""
    first = next(iter(runners.values()))
    weights = sum(each.nbytes for each in (*first.model.parameters(), *first.model.buffers()))
    trained = [parameter.nbytes for parameter in first.parameters]
    state = 2 * sum(trained)
    # AdamW updates one tensor at a time on the CPU, and all at once on a GPU.
    temporaries = 2 * max(trained, default=0) if device == "cpu" else sum(trained)
    free_bytes = memory - weights - state
    can_update = sum(trained) + temporaries <= free_bytes
    largest = {
        name: _largest_batch(runner, free_bytes, batch, device) if can_update else 0
        for name, runner in runners.items()
    }
    return Capacity(memory, weights, state, (batch, 2 * batch), largest)


def _largest_batch(runner: Runner, free_bytes: int, batch: int, device: str) -> int:
    small, large = (_peaks(runner, count, device) for count in (batch, 2 * batch))
    largest = math.inf
    for low, high in zip(small, large, strict=True):
        if high > low:
            growth = (high - low) / batch * (_GROWTH_MARGIN if free_bytes > high else 1)
            largest = min(largest, 2 * batch + (free_bytes - high) / growth)
        elif low > free_bytes:
            return 0
    if largest == math.inf:
        raise ValueError("its memory does not grow with the first dimension of its inputs")
    return max(math.floor(largest), 0)


def _peaks(runner: Runner, batch: int, device: str) -> list[int]:
    """The peak of forward, and of backward from each parameter's gradient to the next."""
    resized = Runner(runner.model, runner.inputs.with_batch(batch), runner.autocast)
    arrivals: list[int] = []

    def step(mark: Mark) -> None:
        def arrived(index: int) -> None:
            arrivals.append(index)
            mark()

        outputs = resized.objective()
        arrived(-1)
        with ExitStack() as hooks:
            for index, parameter in enumerate(resized.parameters):
                hooks.enter_context(parameter.register_hook(lambda _, i=index: arrived(i)))
            resized.backward(outputs)
        arrivals.append(len(resized.parameters))

    phases = allocated_in_phases(step, device)
    peaks = {index: use.peak for index, use in zip(arrivals, phases, strict=True)}
    return [peaks.get(index, 0) for index in range(-1, len(resized.parameters) + 1)]
