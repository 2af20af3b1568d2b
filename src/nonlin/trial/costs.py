"""The time and memory that a model takes."""

from collections.abc import Mapping
from dataclasses import dataclass

from nonlin.measure.memory import allocated
from nonlin.measure.timing import interleaved, synchronised
from nonlin.workloads.runner import Runner


@dataclass(frozen=True)
class Cost:
    """What running one model takes. Memory leaves out the parameters and includes gradients."""

    inference_seconds: float
    training_seconds: float
    held_for_backward_bytes: int
    training_peak_bytes: int
    inference_peak_bytes: int


def measure_costs(runners: Mapping[str, Runner], seconds: float, device: str) -> dict[str, Cost]:
    """Time the runners in turns, for at least `seconds` in all, then measure their memory."""
    inferences = {name: synchronised(each.evaluate, device) for name, each in runners.items()}
    steps = {name: synchronised(each.training_step, device) for name, each in runners.items()}
    # A training step takes about three times as long as inference. It may take seconds, so there
    # is no warm-up: the median leaves out a slow first round.
    inference_times = interleaved(inferences, seconds / 4, min_rounds=3, warm_up=False)
    training_times = interleaved(steps, seconds * 3 / 4, min_rounds=3, warm_up=False)
    costs = {}
    for name, runner in runners.items():
        training = allocated(runner.objective, then=runner.backward, device=device)
        inference = allocated(runner.evaluate, device=device)
        costs[name] = Cost(
            inference_times[name],
            training_times[name],
            training.held,
            training.peak,
            inference.peak,
        )
    return costs
