"""What `accelerate` changed, what it left, and why."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from nonlin.display import Report, Table


@dataclass(frozen=True)
class Entry:
    """One module. `formula` is a catalogue name, a formula's text, or None if it has none."""

    path: str
    kind: str
    formula: str | None
    reason: str
    # The smallest input that runs the kernel, or None for a module that was left.
    min_elements: int | None = None
    # Whether the kernel also runs when a gradient is needed.
    with_gradients: bool = False


class AccelerationReport(Report):
    """The modules that were `changed` and those that were `left`, each a list of entries."""

    title = "nonlin accelerate"

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.changed = [entry for entry in entries if entry.min_elements is not None]
        self.left = [entry for entry in entries if entry.min_elements is None]

    def to_dict(self) -> dict[str, Any]:
        return {
            "changed": [asdict(entry) for entry in self.changed],
            "left": [asdict(entry) for entry in self.left],
        }

    def tables(self) -> list[Table]:
        return [self._changed_table(), *([self._left_table()] if self.left else [])]

    def _changed_table(self) -> Table:
        rows = [
            (
                where,
                count,
                entry.kind,
                entry.formula,
                "always" if entry.with_gradients else "inference",
                entry.reason,
            )
            for entry, where, count in _groups(self.changed)
        ]
        columns = ("modules", "count", "class", "formula", "kernel", "why")
        return Table("Changed", columns, rows, [self._note()])

    def _left_table(self) -> Table:
        rows = [
            (where, count, entry.kind, entry.formula, entry.reason)
            for entry, where, count in _groups(self.left)
        ]
        return Table("Left as it was", ("modules", "count", "class", "formula", "why"), rows)

    def _note(self) -> str:
        sizes = sorted({entry.min_elements or 0 for entry in self.changed})
        if not sizes:
            return "Nothing: no activation module here would gain from a kernel."
        limit = " or ".join(f"{size:,}" for size in sizes)
        return f"Inputs of under {limit} elements still run the original code."


def _groups(entries: Sequence[Entry]) -> list[tuple[Entry, str, int]]:
    """Entries that differ only in their place, each kind with its places and their number."""
    paths = defaultdict(list)
    for entry in entries:
        paths[replace(entry, path="")].append(entry.path)
    return [(entry, _places(found), len(found)) for entry, found in paths.items()]


def _places(paths: Sequence[str]) -> str:
    if len(paths) == 1:
        return paths[0] or "(the model)"
    patterns = list(dict.fromkeys(re.sub(r"(?<![^.])\d+(?![^.])", "*", path) for path in paths))
    return patterns[0] if len(patterns) == 1 else f"{patterns[0]}, ..."
