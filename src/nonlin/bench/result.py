"""What one suite's cells add up to: geometric means, and a verdict on each target."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from statistics import geometric_mean
from typing import Any

from nonlin.bench.suite import Cell, Labels, Suite


@dataclass(frozen=True)
class Verdict:
    """How a target fared."""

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

    suite: Suite
    cells: Sequence[Cell]
    standard: bool = True

    def ratios(self, cell: Cell) -> dict[str, float]:
        return cell.ratios(self.suite.baseline) if self.suite.baseline else {}

    def varying_labels(self) -> list[str]:
        """The names of the labels that tell the cells apart."""
        return [name for name in self.cells[0].labels if len(self._values(name)) > 1]

    def means(self) -> list[Mean]:
        """Over the times of each function, size and so on, and last over all of them."""
        if self.suite.baseline is None or any(cell.is_memory for cell in self.cells):
            return []
        groups = [{name: value} for name in self.varying_labels() for value in self._values(name)]
        return [self._mean(labels) for labels in [*groups, {}]]

    def verdicts(self) -> list[Verdict]:
        return [
            Verdict(
                target=target.description,
                measured=(figure := target.figure(self.cells)),
                bound=target.bound,
                higher_is_better=target.higher_is_better,
                unit=target.unit,
                met=target.is_met(figure),
            )
            for target in self.suite.targets
        ]

    def to_dict(self) -> dict[str, Any]:
        return {
            "description": self.suite.description,
            "baseline": self.suite.baseline,
            "standard": self.standard,
            "cells": [
                {
                    **cell.labels,
                    "bytes" if cell.is_memory else "seconds": cell.seconds,
                    "ratios": self.ratios(cell),
                }
                for cell in self.cells
            ],
            "geometric_means": [asdict(mean) for mean in self.means()],
            "targets": [asdict(verdict) for verdict in self.verdicts()],
        }

    def _values(self, name: str) -> list[str | int]:
        return list(dict.fromkeys(cell.labels[name] for cell in self.cells))

    def _mean(self, labels: Labels) -> Mean:
        rows = [self.ratios(cell) for cell in self.cells if labels.items() <= cell.labels.items()]
        return Mean(labels, {name: geometric_mean(row[name] for row in rows) for name in rows[0]})
