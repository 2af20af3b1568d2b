"""What `nonlin accelerate` prints."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from nonlin.display import Report, Table
from nonlin.measure.memory import format_bytes
from nonlin.measure.timing import format_seconds
from nonlin.models.report import AccelerationReport
from nonlin.trial.agreement import Agreement
from nonlin.trial.capacity import Capacity
from nonlin.trial.costs import Cost

_COLUMNS = ("", "before", "after", "change")


@dataclass(frozen=True)
class Trial(Report):
    """The cost before and after, whether the results agree, and what was changed."""

    title = "nonlin accelerate"

    setting: dict[str, Any]
    notes: Sequence[str]
    changes: AccelerationReport
    agreement: dict[str, Agreement]
    before: Cost
    after: Cost
    capacity: Capacity | None

    @property
    def agrees(self) -> bool:
        return all(agreement.holds for agreement in self.agreement.values())

    @property
    def verdict(self) -> str:
        if not self.agrees:
            return f"{self.setting['model']}: the results differ from the original's"
        peaks = [format_bytes(cost.training_peak_bytes) for cost in (self.after, self.before)]
        times = [format_seconds(cost.training_seconds) for cost in (self.after, self.before)]
        return (
            f"{self.setting['model']}: a training step peaks at {peaks[0]} (was {peaks[1]}) "
            f"and takes {times[0]} (was {times[1]})"
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            **self.setting,
            "notes": self._cost_notes(),
            **self.changes.to_dict(),
            "agrees": self.agrees,
            "agreement": {name: asdict(agreement) for name, agreement in self.agreement.items()},
            "before": asdict(self.before),
            "after": asdict(self.after),
            "capacity": self.capacity and asdict(self.capacity),
        }

    def tables(self) -> list[Table]:
        capacity = [_capacity_table(self.capacity)] if self.capacity else []
        return [self._cost_table(), *capacity, self._agreement_table(), *self.changes.tables()]

    def _cost_table(self) -> Table:
        inference = "evaluation of the loss" if self.setting["has_loss"] else "inference"
        fields = (
            ("peak memory, training step", "training_peak_bytes", _memory_cells),
            ("training step", "training_seconds", _time_cells),
            ("memory held for backward", "held_for_backward_bytes", _memory_cells),
            (f"peak memory, {inference}", "inference_peak_bytes", _memory_cells),
            (inference, "inference_seconds", _time_cells),
        )
        rows = [
            (label, *cells(getattr(self.before, name), getattr(self.after, name)))
            for label, name, cells in fields
        ]
        return Table(self.verdict, _COLUMNS, rows, self._cost_notes())

    def _cost_notes(self) -> list[str]:
        options = {"lora": "LoRA", "checkpointing": "checkpointing", "autocast": "autocast"}
        chosen = "".join(f", {words}" for name, words in options.items() if self.setting[name])
        setting = "Input {inputs}, {dtype}{}, on {device}, threads: {threads}."
        notes = [setting.format(chosen, **self.setting), *self.notes]
        if not self.setting["has_loss"]:
            notes.append("No loss is included: backward starts from the model's outputs.")
        notes.append(
            "Memory includes the gradients, and leaves out the weights and the optimiser's state. "
            "Time leaves out the optimiser's step."
        )
        return notes

    def _agreement_table(self) -> Table:
        rows = [
            (name, f"{found.difference:.1e}", f"{found.tolerance:.1e}", found.holds)
            for name, found in self.agreement.items()
        ]
        is_16_bit = self.setting["dtype"] != "float32" or self.setting["autocast"]
        columns = ("", "relative difference" + " from float32" * is_16_bit, "tolerance", "agree")
        notes = []
        if not self.setting["kernels_checked"]:
            notes.append(
                "No kernel ran in evaluation mode, so this check proves nothing. "
                "If kernels are on but the input was too small, raise --batch or --tokens."
            )
        return Table("Checked against the original", columns, rows, notes)


def _time_cells(before: float, after: float) -> tuple[str, str, str]:
    return format_seconds(before), format_seconds(after), f"{before / after:.2f}x as fast"


def _memory_cells(before: float, after: float) -> tuple[str, str, str]:
    return format_bytes(before), format_bytes(after), f"{after / before - 1:+.0%}" if before else ""


def _capacity_table(capacity: Capacity) -> Table:
    before, after = capacity.largest_batch["before"], capacity.largest_batch["after"]
    row = ("samples", before, after, f"{after / before:.1f}x" if before else "")
    notes = [
        f"It counts the weights ({format_bytes(capacity.weights_bytes)}), AdamW's state "
        f"({format_bytes(capacity.optimiser_bytes)}), gradients and activations, extrapolated "
        "from batches of {} and {}.".format(*capacity.measured_batches),
        "It leaves out the process itself, the CUDA context, the allocator's unused blocks and "
        "gradients kept for accumulation, so leave some room.",
    ]
    if not after:
        notes.insert(0, "Not even one sample fits. Try --lora, --checkpointing or fewer --tokens.")
    title = f"Largest batch in {format_bytes(capacity.memory_bytes)}, estimated"
    return Table(title, _COLUMNS, [row], notes)
