"""A model before and after `accelerate`: the same results, in how much time and memory?"""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch

from nonlin.display import Report, Table
from nonlin.measure.memory import allocated, format_bytes
from nonlin.measure.timing import format_seconds, interleaved
from nonlin.models.acceleration import accelerate, restore
from nonlin.models.report import AccelerationReport
from nonlin.trial.agreement import Agreement, compare, float32_results_of, results_of
from nonlin.workloads.loading import Workload, blaming_the_model
from nonlin.workloads.runner import Runner, twin


@dataclass(frozen=True)
class Cost:
    """What running one model takes. Memory leaves out the parameters and includes gradients."""

    inference_seconds: float
    training_seconds: float
    held_for_backward_bytes: int
    training_peak_bytes: int
    inference_peak_bytes: int


_LABELS = {
    "inference_seconds": "inference",
    "training_seconds": "training step",
    "held_for_backward_bytes": "memory held for backward",
    "training_peak_bytes": "peak memory, training step",
    "inference_peak_bytes": "peak memory, inference",
}


@dataclass(frozen=True)
class Trial(Report):
    """What was changed, whether the results agree, and the cost before and after."""

    title = "nonlin accelerate"

    setting: dict[str, Any]
    changes: AccelerationReport
    agreement: dict[str, Agreement]
    before: Cost
    after: Cost

    @property
    def agrees(self) -> bool:
        return all(agreement.holds for agreement in self.agreement.values())

    def to_dict(self) -> dict[str, Any]:
        return {
            **self.setting,
            **self.changes.to_dict(),
            "agrees": self.agrees,
            "agreement": {name: asdict(agreement) for name, agreement in self.agreement.items()},
            "before": asdict(self.before),
            "after": asdict(self.after),
        }

    def tables(self) -> list[Table]:
        return [*self.changes.tables(), self._agreement_table(), self._cost_table()]

    def _agreement_table(self) -> Table:
        rows = [
            (name, f"{found.difference:.1e}", f"{found.tolerance:.1e}", found.holds)
            for name, found in self.agreement.items()
        ]
        is_narrow = self.setting["dtype"] != "float32"
        columns = ("", "relative difference" + " from float32" * is_narrow, "tolerance", "agree")
        notes = []
        if not self.setting["kernels_checked"]:
            notes.append(
                "No kernel ran in evaluation mode, so this check proves nothing. "
                "If the input was too small, raise --batch or --tokens."
            )
        return Table("Checked against the original", columns, rows, notes)

    def _cost_table(self) -> Table:
        rows = [
            (label, *_cells(name, getattr(self.before, name), getattr(self.after, name)))
            for name, label in _LABELS.items()
        ]
        note = "{model}, {dtype}, input {inputs}, threads: {threads}.".format(**self.setting)
        return Table("Measured", ("", "before", "after", "change"), rows, [note])


def _cells(name: str, before: float, after: float) -> tuple[str, str, str]:
    if name.endswith("seconds"):
        return format_seconds(before), format_seconds(after), f"{before / after:.2f}x as fast"
    return format_bytes(before), format_bytes(after), f"{after / before - 1:+.0%}" if before else ""


def run_trial(
    workload: Workload,
    seconds: float = 10.0,
    dropout: bool = True,
    announce: Callable[[str], object] = lambda _: None,
) -> Trial:
    """Accelerate a twin of the workload's model, and compare it with a twin left as it was."""
    inputs = workload.inputs.map(lambda tensor: tensor.detach().requires_grad_())
    announce("Running the original")
    with blaming_the_model(f"cannot run {workload.name} on inputs of shape {inputs.describe()}"):
        before = Runner(twin(workload.model).eval(), inputs)
        restore(before.model)
        after = Runner(twin(before.model), inputs)
        expected = results_of(before)
        exact = float32_results_of(before) if workload.dtype.itemsize < 4 else None

    announce("Accelerating and checking")
    with blaming_the_model(f"cannot train {workload.name}"):
        checked = accelerate(after.model.eval(), dropout=dropout, inputs=inputs).changed
        changes = accelerate(after.model.train(), dropout=dropout, inputs=inputs)
    agreement = compare(results_of(after), expected, exact)
    del expected, exact

    announce("Measuring time and memory")
    with blaming_the_model(f"cannot measure {workload.name}"):
        costs = measure_costs({"before": before, "after": after}, seconds)
    setting = {
        "model": workload.name,
        "dtype": str(workload.dtype).removeprefix("torch."),
        "inputs": inputs.describe(),
        "threads": torch.get_num_threads(),
        "kernels_checked": len(checked),
    }
    return Trial(setting, changes, agreement, costs["before"], costs["after"])


def measure_costs(runners: Mapping[str, Runner], seconds: float) -> dict[str, Cost]:
    """Time the runners in turns, for at least `seconds` in all, then measure their memory."""
    inferences = {name: runner.infer for name, runner in runners.items()}
    steps = {name: runner.training_step for name, runner in runners.items()}
    # A training step takes about three times as long as inference.
    inference_times = interleaved(inferences, seconds / 4, min_rounds=3)
    training_times = interleaved(steps, seconds * 3 / 4, min_rounds=3)
    costs = {}
    for name, runner in runners.items():
        training = allocated(runner.forward, then=runner.backward)
        inference = allocated(runner.infer)
        costs[name] = Cost(
            inference_times[name],
            training_times[name],
            training.held,
            training.peak,
            inference.peak,
        )
    return costs
