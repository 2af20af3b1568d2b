"""Tables as rich draws them. Import this lazily: rich is slow to load."""

import io
from collections.abc import Iterator, Sequence

import rich.box
import rich.table
from rich.console import Console, Group, RenderableType
from rich.text import Text

from nonlin.display.table import Table, printable

# Output that goes to a file or a string has no window to fit, so its rows stay on one line.
UNWRAPPED_WIDTH = 160


def renderable(tables: Sequence[Table]) -> Group:
    """The tables one below another, with a blank line between them."""
    parts = [part for table in tables for part in (Text(), *_parts(table))]
    return Group(*parts[1:])


def plain_text(tables: Sequence[Table]) -> str:
    buffer = io.StringIO()
    console = Console(file=buffer, width=UNWRAPPED_WIDTH, color_system=None, force_jupyter=False)
    console.print(renderable(tables))
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def _parts(table: Table) -> Iterator[RenderableType]:
    # Text objects are never read as markup, as strings would be.
    yield Text(printable(table.title), style="bold")
    if table.rows:
        yield _grid(table)
    for note in table.notes:
        yield Text(printable(note), style="dim")


def _grid(table: Table) -> rich.table.Table:
    grid = rich.table.Table(
        box=rich.box.SIMPLE_HEAD,
        show_header=any(table.columns),
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
    )
    for name, numeric in zip(table.columns, table.numeric_columns(), strict=True):
        heading = Text(printable(name))
        grid.add_column(heading, justify="right" if numeric else "left", overflow="fold")
    for row in table.text_rows():
        grid.add_row(*map(Text, row))
    return grid
