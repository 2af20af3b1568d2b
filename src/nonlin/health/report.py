"""The report of `diagnose` and `monitor`."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import nn

from nonlin.display import Figure, Report, Table
from nonlin.health import plots
from nonlin.health.coverage import unseen_parts
from nonlin.health.findings import Finding, Thresholds
from nonlin.health.layer import Layer, has_levelled_off, summarise
from nonlin.health.record import Record
from nonlin.health.rules import find_problems

NOT_ENOUGH_DATA, PARTLY_CHECKED = "not enough data", "partly checked"
_COLUMNS = (
    *("layer", "activation", "units", "samples", "input mean", "input std", "firing"),
    *("silent", "dead", "dormant", "saturated", "output", "gradient"),
)


@dataclass(frozen=True)
class Diagnosis(Report):
    """`layers` are in execution order, and `findings` have the most severe first."""

    title = "nonlin diagnose"
    tables_before_figures = 1

    layers: list[Layer]
    findings: list[Finding]
    thresholds: Thresholds
    notes: Sequence[str] = ()
    # The model's name, shown beside the verdict.
    name: str = ""
    # The parts that could not be checked, with the reasons.
    unseen: Mapping[str, str] = field(default_factory=dict)
    # How many softmaxes and expert selections were checked.
    softmaxes: int = 0
    has_seen_loss: bool = False
    # With `monitor`: the step of this report, and the statistics of all checks so far.
    step: int | None = None
    history: plots.History = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, model: nn.Module, record: Record, thresholds: Thresholds) -> "Diagnosis":
        layers = [summarise(site, thresholds.min_samples) for site in record.sites.values()]
        notes = ["Padding is left out of all statistics."] * record.is_masked
        if not layers:
            notes.append("No activation ran." if record.passes else "The model has not run yet.")
        few = (
            f"there is {NOT_ENOUGH_DATA}: a site needs {thresholds.min_samples} samples or tokens, "
            "and an image counts as 4"
        )
        unseen = unseen_parts(model, record) | {e.name: few for e in layers if not e.enough_data}
        findings = (
            find_problems(model, layers, record, thresholds)
            if record.passes or record.non_finite
            else []
        )
        softmaxes = sum(e.sums["rows"] >= thresholds.min_samples for e in record.softmaxes.values())
        return cls(
            layers,
            findings,
            thresholds,
            notes,
            type(model).__name__,
            unseen,
            softmaxes,
            bool(record.losses),
        )

    @property
    def verdict(self) -> str:
        """One of `error`, `warning`, `healthy`, `partly checked` and `not enough data`."""
        if self.findings and self.findings[0].severity != "info":
            return self.findings[0].severity
        checked = sum(layer.enough_data for layer in self.layers) if self.layers else self.softmaxes
        if 2 * checked < max(len(self.layers), 1):
            return NOT_ENOUGH_DATA
        return PARTLY_CHECKED if self.unseen else "healthy"

    def to_dict(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "name": self.name,
            "step": self.step,
            "unseen": dict(self.unseen),
            "findings": [finding.to_dict() for finding in self.findings],
            "layers": [layer.to_dict() for layer in self.layers],
            "thresholds": asdict(self.thresholds),
            "notes": [*self._notes_on_unseen(), *self._notes_on_silence(), *self.notes],
        }

    def tables(self) -> list[Table]:
        columns = ["severity", "kind", "layer", "evidence"]
        groups = itertools.groupby(self.findings, lambda each: (each.severity, each.kind))
        rows = [[*key, *_describe(list(findings))] for key, findings in groups]
        remedies = dict.fromkeys(each.remedy for each in self.findings if each.severity != "info")
        notes = [
            f"{'Then, if it persists' if i else 'Remedy'}: {r}" for i, r in enumerate(remedies)
        ]
        step = "" if self.step is None else f"step {self.step:,}"
        subject = ", ".join(filter(None, [self.name, step]))
        title = f"Findings: {self.verdict}" + f" ({subject})" * bool(subject)
        notes += () if self.layers else self.notes
        findings = Table(title, columns, rows, notes + self._notes_on_unseen())
        if not self.layers:
            return [findings]
        notes = [*self._notes_on_silence(), *self.notes]
        return [findings, Table("Activations", _COLUMNS, list(map(_row, self.layers)), notes)]

    def figures(self) -> list[Figure]:
        return plots.over_time(self.history, self.findings) + plots.figures(
            self.layers, self.findings
        )

    def _notes_on_unseen(self) -> list[str]:
        parts: dict[str, list[str]] = {}
        for name, reason in self.unseen.items():
            parts.setdefault(reason, []).append(name)
        notes = [f"Not checked: {_listed(names)}; {reason}." for reason, names in parts.items()]
        if self.layers and not self.has_seen_loss:
            notes.append("No torch loss function ran, so the output was not checked against one.")
        return notes

    def _notes_on_silence(self) -> list[str]:
        checked = [layer for layer in self.layers if layer.enough_data and layer.dead is not None]
        layer = max(checked, key=lambda layer: layer.silent, default=None)
        if layer is None or layer.silent < 0.1 or layer.silent_earlier is None:
            return []
        is_level = has_levelled_off(layer.silent, layer.silent_earlier)
        trend = "has levelled off" if is_level else "is still falling"
        return [
            f"Layer {layer.name} has {layer.silent:.0%} of its units silent on {layer.samples:,} "
            f"unmasked samples. On the first {layer.earlier_samples:,} it was "
            f"{layer.silent_earlier:.0%}, so it {trend}. This alone is no reason to prune."
        ]


def _describe(findings: list[Finding]) -> tuple[str, str]:
    """Findings of one kind share a row, with the evidence of the first."""
    first = findings[0]
    since = "" if first.step is None else f" It began by step {first.step:,}."
    return _listed([finding.layer for finding in findings]), first.evidence + since


def _listed(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"


def _row(layer: Layer) -> list[object]:
    shares = (layer.firing_rate, layer.silent, layer.dead, layer.dormant, layer.saturation)
    return [
        *(layer.name, plots.shortened(layer.activation, 24), layer.units, layer.samples),
        *(layer.input_mean, layer.input_std),
        *[None if share is None else f"{share:.0%}" for share in shares],
        *(layer.output_rms, layer.gradient_norm),
    ]
