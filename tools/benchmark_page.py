"""Publish the saved output of `nonlin bench SUITE --json`.

The suites replace those of the same name in docs/benchmarks.json. The tables and plots of
docs/benchmarks.md are then written again from that file.
"""

import argparse
import json
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nonlin.bench import SUITES
from nonlin.bench.plot import lead_figure, step_figure
from nonlin.bench.report import verdict_row
from nonlin.bench.result import FASTER_PEER, SuiteResult
from nonlin.bench.steps import BOTH
from nonlin.bench.suite import PEAK, TRAINING, Cell
from nonlin.bench.wording import quantity
from nonlin.display import Table
from nonlin.display.markdown import markdown

type Data = dict[str, dict[str, Any]]


def read_run(file: Path) -> Data:
    """Each suite of a run with its machine, without the figures that follow from the cells."""
    try:
        saved = json.loads(file.read_text(encoding="utf-8"))
        results = [SuiteResult.from_dict(*each) for each in saved["suites"].items()]
        machine = saved["machine"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SystemExit(f"{file} is not output of `nonlin bench --json`: {error!r}") from None
    return {
        result.name: {
            "description": result.description,
            "machine": machine,
            "baseline": result.baseline,
            "standard": result.standard,
            "targets": [asdict(verdict) for verdict in result.verdicts],
            "cells": [_rounded(cell) for cell in result.cells],
        }
        for result in results
    }


def _rounded(cell: Cell) -> dict[str, Any]:
    values = {name: float(f"{value:.4g}") for name, value in cell.values.items()}
    return {"labels": cell.labels, "unit": cell.unit, "values": values}


def data_text(data: Data) -> str:
    """JSON with one line for each cell and target, so that grep and diff work on it."""

    def field(key: str, value: object) -> str:
        if not isinstance(value, list):
            return f'  "{key}": {json.dumps(value)}'
        return f'  "{key}": [' + ",".join(f"\n   {json.dumps(each)}" for each in value) + "]"

    suites = (
        f' "{name}": {{\n' + ",\n".join(field(*each) for each in suite.items()) + "}"
        for name, suite in data.items()
    )
    return "{\n" + ",\n".join(suites) + "\n}\n"


def steps_table(result: SuiteResult) -> Table:
    cells = {(cell.labels["model"], cell.labels["measure"]): cell.values for cell in result.cells}
    names = ("nonlin", "compile", BOTH)
    rows = []
    for model in result.label_values()["model"]:
        peak, time = cells[model, PEAK], cells[model, TRAINING]
        eager = f"{quantity(peak['eager'], 'B')}, {quantity(time['eager'], 's')}"
        others = [
            f"{peak[name] / peak['eager']:.2f}, {time['eager'] / time[name]:.2f}x"
            if name in peak
            else None
            for name in names
        ]
        rows.append([model, eager, *others])
    return Table("", ["model", "eager", *names], rows)


def suites_table(results: Sequence[SuiteResult]) -> Table:
    rows = []
    for result in results:
        means = result.means()
        lead = means[-1].ratios.get(FASTER_PEER) if means else None
        speed = quantity(lead, "x") if lead else None
        losses = f"{len(result.losses())} of {len(result.cells)}" if lead else None
        met = f"{sum(each.met for each in result.verdicts)} of {len(result.verdicts)}"
        rows.append(
            [result.name, result.description, speed, losses, met if result.verdicts else None]
        )
    return Table("", ["suite", "what it measures", "speed-up", "losses", "targets met"], rows)


def missed_table(results: Sequence[SuiteResult]) -> Table:
    rows = [
        [result.name, *verdict_row(verdict)]
        for result in results
        for verdict in result.verdicts
        if not verdict.met
    ]
    return Table("", ["suite", "target", "goal", "measured"], rows)


def machine_text(data: Data) -> str:
    facts: dict[str, dict[str, None]] = {}
    for suite in data.values():
        for name, value in suite["machine"].items():
            facts.setdefault(name, {})[value] = None
    text = "; ".join(f"{name} {' or '.join(values)}" for name, values in facts.items())
    return markdown(Table("", [], [], [f"Measured with {text}."]))


def filled(page: str, sections: dict[str, str]) -> str:
    """The page with each text between `<!-- name -->` and the next `<!-- end -->`."""

    def section(match: re.Match[str]) -> str:
        return f"<!-- {match[1]} -->\n{sections.get(match[1], '')}\n<!-- end -->"

    return re.sub(r"<!-- (\w+) -->\n.*?<!-- end -->", section, page, flags=re.DOTALL)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--docs", type=Path, default=Path(__file__).parents[1] / "docs")
    options = parser.parse_args(arguments)
    data_file, page_file = (options.docs / f"benchmarks.{kind}" for kind in ("json", "md"))

    data = json.loads(data_file.read_text(encoding="utf-8"))
    for file in options.files:
        data |= read_run(file)
    data = {name: data[name] for name in SUITES if name in data}
    results = {name: SuiteResult.from_dict(name, saved) for name, saved in data.items()}

    sections = {
        "machine": machine_text(data),
        "steps": markdown(steps_table(results["steps"])),
        "suites": markdown(suites_table([*results.values()])),
        "missed": markdown(missed_table([*results.values()])),
    }
    texts = {
        data_file: data_text(data),
        page_file: filled(page_file.read_text(encoding="utf-8"), sections),
        options.docs / "steps.svg": step_figure(results["steps"]).svg(),
        options.docs / "benchmarks.svg": lead_figure(results["headline"]).svg(),
    }
    for file, text in texts.items():
        file.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
