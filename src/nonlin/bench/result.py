"""One suite's results: its cells, their geometric means, and whether each target is met."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from statistics import geometric_mean
from typing import Any, Self

from nonlin.bench.suite import Cell, Labels, Suite

FASTER_PEER = "faster peer"


@dataclass(frozen=True)
class Verdict:
    """A target, its measured figure, and whether it is met."""

    target: str
    measured: float
    bound: float
    higher_is_better: bool
    unit: str
    met: bool


@dataclass(frozen=True)
class Mean:
    """The geometric means of the ratios, over the cells that carry these labels."""

    labels: Labels
    ratios: dict[str, float]


@dataclass(frozen=True)
class SuiteResult:
    """A suite's cells. They are `standard` if they are the ones that its targets are set for."""

    name: str
    description: str
    baseline: str | None
    cells: Sequence[Cell]
    verdicts: Sequence[Verdict]
    standard: bool = True

    @classmethod
    def judge(cls, suite: Suite, cells: Sequence[Cell], standard: bool = True) -> Self:
        """Check each target that covers at least one of the cells."""
        verdicts = [
            Verdict(t.description, figure, t.bound, t.higher_is_better, t.unit, t.is_met(figure))
            for t in suite.targets
            if not math.isnan(figure := t.figure(cells))
        ]
        return cls(suite.name, suite.description, suite.baseline, cells, verdicts, standard)

    @classmethod
    def from_dict(cls, name: str, saved: dict[str, Any]) -> Self:
        cells = [Cell(cell["labels"], cell["values"]) for cell in saved["cells"]]
        verdicts = [Verdict(**verdict) for verdict in saved["targets"]]
        description, baseline = saved["description"], saved["baseline"]
        return cls(name, description, baseline, cells, verdicts, saved["standard"])

    def to_dict(self) -> dict[str, Any]:
        return {
            "description": self.description,
            "baseline": self.baseline,
            "standard": self.standard,
            "cells": [
                {**asdict(cell), "unit": cell.unit, "ratios": self.ratios(cell)}
                for cell in self.cells
            ],
            "geometric_means": [asdict(mean) for mean in self.means()],
            "targets": [asdict(verdict) for verdict in self.verdicts],
        }

    def ratios(self, cell: Cell) -> dict[str, float]:
        return cell.ratios(self.baseline) if self.baseline in cell.values else {}

    def contenders(self) -> list[str]:
        return list(dict.fromkeys(name for cell in self.cells for name in cell.values))

    def label_values(self) -> dict[str, list[str | int]]:
        """Each label's values, in order. A cell that lacks the label counts as having ""."""
        names = dict.fromkeys(name for cell in self.cells for name in cell.labels)
        return {
            name: list(dict.fromkeys(cell.labels.get(name, "") for cell in self.cells))
            for name in names
        }

    def varying_labels(self) -> list[str]:
        """The names of the labels that tell the cells apart."""
        return [name for name, values in self.label_values().items() if len(values) > 1]

    def losses(self) -> list[Cell]:
        return [cell for cell in self.cells if cell.is_loss]

    def means(self) -> list[Mean]:
        """Over the timed cells of each function, size and so on, and last over all of them."""
        values = self.label_values()
        groups = [{name: value} for name in self.varying_labels() for value in values[name]]
        return [mean for mean in map(self._mean, [*groups, {}]) if mean.ratios]

    def _mean(self, labels: Labels) -> Mean:
        columns: dict[str, list[float]] = {}
        for cell in self.cells:
            if cell.unit == "s" and labels.items() <= cell.labels.items():
                best = {} if cell.lead is None else {FASTER_PEER: cell.lead}
                for name, ratio in (self.ratios(cell) | best).items():
                    columns.setdefault(name, []).append(ratio)
        return Mean(labels, {name: geometric_mean(each) for name, each in columns.items()})
