"""A benchmark run as tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nonlin.bench.result import SuiteResult, Verdict
from nonlin.bench.suite import Cell, Labels
from nonlin.display import Report, Table
from nonlin.measure.memory import format_bytes
from nonlin.measure.timing import format_seconds


@dataclass(frozen=True)
class BenchReport(Report):
    """Every cell of every suite that ran, their means, the machine, and the targets."""

    machine: dict[str, str]
    results: Sequence[SuiteResult]

    title = "nonlin bench"

    def to_dict(self) -> dict[str, Any]:
        suites = {result.suite.name: result.to_dict() for result in self.results}
        return {"machine": self.machine, "suites": suites}

    def tables(self) -> list[Table]:
        tables = []
        for result in self.results:
            tables.append(_cells_table(result))
            if len(result.means()) > 1:
                tables.append(_means_table(result))
        machine = Table("Machine", ["", ""], list(self.machine.items()))
        return [*tables, machine, _targets_table(self.results)]


def describe(labels: Labels) -> str:
    """Labels in a line: "function gelu, size 2^16"."""
    return ", ".join(f"{name} {_label(value)}" for name, value in labels.items())


def _cells_table(result: SuiteResult) -> Table:
    suite, first = result.suite, result.cells[0]
    varying = result.varying_labels()
    shared = {name: value for name, value in first.labels.items() if name not in varying}
    notes = [f"Median times; {describe(shared)}." if shared else "Median times."]
    if suite.baseline:
        notes.append(f"In brackets: the figure as a multiple of the {suite.baseline} column's.")
    rows = [
        [*(_label(cell.labels[name]) for name in varying), *_times(result, cell)]
        for cell in result.cells
    ]
    return Table(f"{suite.name}: {suite.description}", [*varying, *first.seconds], rows, notes)


def _times(result: SuiteResult, cell: Cell) -> list[str]:
    brackets = {name: f" ({ratio:.2f}x)" for name, ratio in result.ratios(cell).items()}
    show = format_bytes if cell.is_memory else format_seconds
    return [show(time) + brackets.get(name, "") for name, time in cell.seconds.items()]


def _means_table(result: SuiteResult) -> Table:
    means = result.means()
    rows = [
        [describe(mean.labels) or "all", *(f"{ratio:.2f}x" for ratio in mean.ratios.values())]
        for mean in means
    ]
    title = f"{result.suite.name}: time over {result.suite.baseline}, geometric means"
    return Table(title, ["cases", *means[0].ratios], rows)


def _targets_table(results: Sequence[SuiteResult]) -> Table:
    rows = [
        [result.suite.name, *_verdict_row(verdict, result.standard)]
        for result in results
        for verdict in result.verdicts()
    ]
    all_standard = all(result.standard for result in results)
    notes = [] if all_standard else ["* On the chosen cases, not those that the target is set for."]
    return Table("Targets", ["suite", "target", "goal", "measured", "verdict"], rows, notes)


def _verdict_row(verdict: Verdict, standard: bool) -> list[str]:
    show = format_seconds if verdict.unit == "s" else "{:.2f}x".format
    goal = f"{'at least' if verdict.higher_is_better else 'at most'} {show(verdict.bound)}"
    outcome = ("met" if verdict.met else "missed") + ("" if standard else "*")
    return [verdict.target, goal, show(verdict.measured), outcome]


def _label(value: str | int) -> str:
    is_large_power_of_two = isinstance(value, int) and value >= 1024 and value.bit_count() == 1
    return f"2^{int(value).bit_length() - 1}" if is_large_power_of_two else str(value)
