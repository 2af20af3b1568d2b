"""Tables as GitHub's Markdown."""

import re
from collections.abc import Sequence

from nonlin.display.table import Table, printable

# An underscore inside a word is not markup.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")


def markdown(table: Table) -> str:
    """The rows and the notes, without the title."""
    rule = "|".join("--:" if numeric else "---" for numeric in table.numeric_columns())
    grid = [_row(table.columns), f"|{rule}|", *map(_row, table.text_rows())]
    return "\n\n".join([*(["\n".join(grid)] if table.rows else []), *map(_escaped, table.notes)])


def _row(texts: Sequence[str]) -> str:
    return f"| {' | '.join(map(_escaped, texts))} |"


def _escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text)).replace("\n", "<br>")
