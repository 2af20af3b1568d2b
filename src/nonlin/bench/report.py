"""A benchmark run as tables and plots."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nonlin.bench.plot import lead_figure, step_figure
from nonlin.bench.result import SuiteResult, Verdict
from nonlin.bench.suite import Cell, Labels
from nonlin.bench.wording import describe, label_text, quantity
from nonlin.display import Figure, Report, Table


@dataclass(frozen=True)
class BenchReport(Report):
    """Every cell of every suite that ran, their means, the machine, and the targets."""

    machine: dict[str, str]
    results: Sequence[SuiteResult]

    title = "nonlin bench"

    def to_dict(self) -> dict[str, Any]:
        suites = {result.name: result.to_dict() for result in self.results}
        return {"machine": self.machine, "suites": suites}

    def tables(self) -> list[Table]:
        tables = []
        for result in self.results:
            tables.append(_cells_table(result))
            if len(result.means()) > 1:
                tables.append(_means_table(result))
        tables.append(Table("Machine", ["", ""], list(self.machine.items())))
        targets = _targets_table(self.results)
        return [*tables, targets] if targets.rows else tables

    def figures(self) -> list[Figure]:
        return [
            figure
            for result in self.results
            if (figure := step_figure(result) if result.name == "steps" else lead_figure(result))
        ]


def _shared_labels(result: SuiteResult) -> Labels:
    return {name: values[0] for name, values in result.label_values().items() if len(values) == 1}


def _targets_table(results: Sequence[SuiteResult]) -> Table:
    rows = [
        [
            result.name,
            *verdict_row(verdict),
            ("met" if verdict.met else "missed") + ("" if result.standard else "*"),
        ]
        for result in results
        for verdict in result.verdicts
    ]
    all_standard = all(result.standard for result in results if result.verdicts)
    notes = [] if all_standard else ["* On the chosen cases, not those that the target is set for."]
    return Table("Targets", ["suite", "target", "goal", "measured", "verdict"], rows, notes)


def verdict_row(verdict: Verdict) -> list[str]:
    side = "at least" if verdict.higher_is_better else "at most"
    bound, measured = (quantity(each, verdict.unit) for each in (verdict.bound, verdict.measured))
    return [verdict.target, f"{side} {bound}", measured]


def _cells_table(result: SuiteResult) -> Table:
    varying, contenders = result.varying_labels(), result.contenders()
    notes = [f"Every row: {describe(shared)}."] if (shared := _shared_labels(result)) else []
    if result.baseline:
        notes.append(f"In brackets: as a multiple of the {result.baseline} column.")
    if losses := result.losses():
        notes.append(f"nonlin is behind a peer in {len(losses)} of {len(result.cells)} cells.")
    rows = [
        [
            *(label_text(cell.labels.get(name, "")) for name in varying),
            *(_entry(result, cell, name) for name in contenders),
        ]
        for cell in result.cells
    ]
    return Table(f"{result.name}: {result.description}", [*varying, *contenders], rows, notes)


def _entry(result: SuiteResult, cell: Cell, name: str) -> str:
    if name not in cell.values:
        return ""
    ratio = result.ratios(cell).get(name)
    return quantity(cell.values[name], cell.unit) + ("" if ratio is None else f" ({ratio:.2f}x)")


def _means_table(result: SuiteResult) -> Table:
    means = result.means()
    names = list(means[-1].ratios)
    rows = [
        [
            describe(mean.labels) or "all",
            *(quantity(mean.ratios[name], "x") if name in mean.ratios else "" for name in names),
        ]
        for mean in means
    ]
    title = f"{result.name}: time over {result.baseline}, geometric means"
    return Table(title, ["cases", *names], rows)
