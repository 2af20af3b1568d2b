"""The report of `accelerate`: which modules get kernels, which do not, and why."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from nonlin.display import Report, Table


@dataclass(frozen=True)
class ModuleEntry:
    """One module. `formula` is a catalogue name, a formula's text, or None if it has neither."""

    path: str
    kind: str
    formula: str | None
    reason: str
    # The smallest tensor that gets a kernel on the CPU, or None if the module gets no kernel.
    min_elements: int | None = None


class AccelerationReport(Report):
    """`changed` lists the modules that get a kernel, and `left` those that do not."""

    title = "nonlin accelerate"

    def __init__(
        self,
        entries: Sequence[ModuleEntry],
        model: str,
        has_run: bool,
        may_drop: bool,
        has_kernels: bool = True,
    ) -> None:
        self.changed = [entry for entry in entries if entry.min_elements is not None]
        self.left = [entry for entry in entries if entry.min_elements is None]
        self.model = model
        # True if the entries describe a run on example inputs, and False if they are predictions.
        self.has_run = has_run
        # Whether a seed may now give other dropout masks than it gave before.
        self.changes_random_stream = may_drop
        self._has_kernels = has_kernels

    def to_dict(self) -> dict[str, Any]:
        return {
            "changed": [asdict(entry) for entry in self.changed],
            "left": [asdict(entry) for entry in self.left],
            "has_run": self.has_run,
            "changes_random_stream": self.changes_random_stream,
        }

    def tables(self) -> list[Table]:
        if not self._has_kernels:
            note = "NONLIN_KERNELS=0 is set, or a warning has named the cause."
            return [_table(f"Kernels are off, so {self.model} runs as before", [], [note])]
        changed = _table(self._heading(), self.changed, self._notes())
        return [changed, _table("Left as it was", self.left)] if self.left else [changed]

    def _heading(self) -> str:
        if self.has_run:
            return f"{'Kernels that' if self.changed else 'No kernel'} ran in {self.model}"
        return f"Kernels expected in {self.model}"

    def _notes(self) -> list[str]:
        notes = []
        if not self.has_run:
            notes.append(
                "Gates and formulas written inline are fused too, and small inputs run as before. "
                "accelerate(model, inputs=...) shows which kernels run."
            )
        if self.changes_random_stream:
            notes.append(
                "Dropout keeps its distribution, but not torch's random stream. "
                "dropout=False (--no-dropout) leaves it alone."
            )
        return notes


def _table(title: str, entries: Sequence[ModuleEntry], notes: Sequence[str] = ()) -> Table:
    rows = [
        (where, count, entry.kind, entry.formula, entry.reason)
        for entry, where, count in _groups(entries)
    ]
    return Table(title, ("modules", "count", "class", "computes", "why"), rows, notes)


def _groups(entries: Sequence[ModuleEntry]) -> list[tuple[ModuleEntry, str, int]]:
    """Group entries that differ only in their path: an entry, a path pattern and a count each."""
    paths = defaultdict(list)
    for entry in entries:
        paths[replace(entry, path="")].append(entry.path)
    return [(entry, _places(found), len(found)) for entry, found in paths.items()]


def _places(paths: Sequence[str]) -> str:
    if len(paths) == 1:
        return paths[0] or "(the model)"
    patterns = list(dict.fromkeys(re.sub(r"(?<![^.])\d+(?![^.])", "*", path) for path in paths))
    return patterns[0] if len(patterns) == 1 else f"{patterns[0]}, ..."
