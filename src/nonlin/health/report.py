"""The report of `diagnose` and `monitor`."""

import itertools
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from nonlin.display import Figure, Report, Table
from nonlin.health import plots
from nonlin.health.findings import Finding, Thresholds
from nonlin.health.layer import Layer, has_levelled_off, summarise
from nonlin.health.rules import judge
from nonlin.health.watcher import Record

NOT_ENOUGH_DATA = "not enough data"
_COLUMNS = (
    *("layer", "activation", "units", "samples", "input mean", "input std", "firing"),
    *("silent", "dead", "dormant", "saturated", "output", "gradient"),
)


@dataclass(frozen=True)
class Diagnosis(Report):
    """`layers` in running order, and `findings` with the gravest first."""

    title = "nonlin diagnose"
    tables_before_figures = 1

    layers: list[Layer]
    findings: list[Finding]
    thresholds: Thresholds
    notes: Sequence[str] = ()
    # The model's, to stand beside the verdict.
    name: str = ""

    @classmethod
    def of(
        cls, record: Record, limits: Thresholds, notes: Sequence[str] = (), name: str = ""
    ) -> "Diagnosis":
        layers = [summarise(site, limits.min_samples) for site in record.sites.values()]
        notes = [*notes, *["Padding is left out of every figure."] * record.is_masked]
        return cls(layers, judge(layers, record, limits), limits, notes, name)

    @property
    def verdict(self) -> str:
        """One of `error`, `warning`, `healthy` and `not enough data`."""
        if self.findings and self.findings[0].severity != "info":
            return self.findings[0].severity
        judged = sum(layer.enough_data for layer in self.layers)
        return "healthy" if 2 * judged >= max(len(self.layers), 1) else NOT_ENOUGH_DATA

    def to_dict(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "name": self.name,
            "findings": [asdict(finding) for finding in self.findings],
            "layers": [layer.to_dict() for layer in self.layers],
            "thresholds": asdict(self.thresholds),
            "notes": [*self._notes_on_data(), *self._notes_on_silence(), *self.notes],
        }

    def tables(self) -> list[Table]:
        columns = ["severity", "kind", "layer", "evidence"]
        groups = itertools.groupby(self.findings, lambda each: (each.severity, each.kind))
        rows = [[*key, *_describe(list(findings))] for key, findings in groups]
        remedies = dict.fromkeys(each.remedy for each in self.findings if each.severity != "info")
        notes = [
            f"{'Then, if it persists' if i else 'Remedy'}: {r}" for i, r in enumerate(remedies)
        ]
        title = f"Findings: {self.verdict}" + f" ({self.name})" * bool(self.name)
        findings = Table(title, columns, rows, notes + self._notes_on_data())
        if not self.layers:
            return [findings]
        notes = [*self._notes_on_silence(), *self.notes]
        return [findings, Table("Activations", _COLUMNS, list(map(_row, self.layers)), notes)]

    def figures(self) -> list[Figure]:
        return plots.figures(self.layers, self.findings)

    def _notes_on_data(self) -> list[str]:
        if not self.layers:
            return [
                "No activation ran. Those inside nn.LSTM, nn.GRU or TorchScript cannot be seen."
            ]
        if not (few := [layer.name for layer in self.layers if not layer.enough_data]):
            return []
        return [
            f"There is {NOT_ENOUGH_DATA} to judge {_listed(few)}: a site needs "
            f"{self.thresholds.min_samples} samples or tokens, and an image counts as 4."
        ]

    def _notes_on_silence(self) -> list[str]:
        judged = [layer for layer in self.layers if layer.enough_data and layer.dead is not None]
        layer = max(judged, key=lambda layer: layer.silent, default=None)
        if layer is None or layer.silent < 0.1 or layer.silent_earlier is None:
            return []
        is_level = has_levelled_off(layer.silent, layer.silent_earlier)
        trend = "has levelled off" if is_level else "is still falling"
        return [
            f"Layer {layer.name} has {layer.silent:.0%} of its units silent on {layer.samples:,} "
            f"unmasked samples. On the first {layer.earlier_samples:,} it was "
            f"{layer.silent_earlier:.0%}, so it {trend}. Silence is no reason to prune."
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
