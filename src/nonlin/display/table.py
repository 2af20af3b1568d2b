"""A table's content, independent of how it is rendered."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

# A number with at most a unit after it, such as "1,024", "2^20", "1.7x" or "3e-05 s".
_QUANTITY = re.compile(r"[-+]?\d[\d,.^]*(e[-+]?\d+)? ?[^\s\d]{0,3}")


def printable(text: str) -> str:
    """Escape control characters, so that a user's text cannot send commands to a terminal."""
    return "".join(
        character if character.isprintable() or character == "\n" else ascii(character)[1:-1]
        for character in text
    )


def cell_text(value: object) -> str:
    """Format a value for a table. None is blank, and numbers are shortened."""
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"
        case _:
            return printable(str(value))


@dataclass(frozen=True)
class Table:
    """Rows under a title, with notes below. All of it is plain text, never markup."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    notes: Sequence[str] = ()

    def __post_init__(self) -> None:
        for row in self.rows:
            if len(row) != len(self.columns):
                raise ValueError(
                    f"table {self.title!r} has {len(self.columns)} columns, "
                    f"but the row {row!r} has {len(row)} cells"
                )

    def text_rows(self) -> list[list[str]]:
        return [[cell_text(value) for value in row] for row in self.rows]

    def numeric_columns(self) -> list[bool]:
        """For each column, whether it holds only quantities, and so is aligned to the right."""
        rows = self.text_rows()
        return [
            all(_QUANTITY.fullmatch(row[index]) for row in rows if row[index])
            for index in range(len(self.columns))
        ]
