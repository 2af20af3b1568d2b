"""Tables in a terminal. Import this lazily: rich is slow to load."""

import itertools
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from nonlin.display.layout import GAP, Panel, longest_piece, panels, total_width, wrap
from nonlin.display.table import Table, printable

# Output that goes to a file or a string has no window to fit, so its rows stay on one line.
UNWRAPPED_WIDTH = 160


@dataclass(frozen=True)
class Stacked:
    """Tables, and drawings with ANSI colours, one below another."""

    parts: Sequence[Table | str]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Text("\n", no_wrap=True, overflow="crop").join(self.lines(options.max_width))

    def __str__(self) -> str:
        width = shutil.get_terminal_size((UNWRAPPED_WIDTH, 0)).columns
        return "\n".join(line.plain.rstrip() for line in self.lines(width))

    def lines(self, width: int) -> Iterator[Text]:
        for index, part in enumerate(self.parts):
            yield from [Text()] * bool(index)
            if isinstance(part, Table):
                yield from _table(part, max(width, 20))
            else:
                yield from Text.from_ansi(part).split()


def _table(table: Table, width: int) -> Iterator[Text]:
    # Text objects are never read as markup, as strings would be.
    if table.title:
        yield from (Text(line, "bold") for line in wrap(printable(table.title), width, cell_len))
    for index, panel in enumerate(panels(table, width, cell_len)):
        yield from [Text()] * bool(index)
        yield from _grid(panel, width)
    for note in table.notes:
        yield from (Text(line, "dim") for line in wrap(printable(note), width, cell_len))


def _grid(panel: Panel, width: int) -> Iterator[Text]:
    widths = dict(enumerate(panel.widths))

    def lines(cells: dict[int, str], from_bottom: bool = False) -> list[str]:
        wrapped = [wrap(cells.get(index, ""), size, cell_len) for index, size in widths.items()]
        order = -1 if from_bottom else 1
        across = itertools.zip_longest(*(each[::order] for each in wrapped), fillvalue="")
        return [(" " * GAP).join(map(padded, widths, texts)).rstrip() for texts in across][::order]

    def padded(index: int, text: str) -> str:
        spaces = " " * (widths[index] - cell_len(text))
        return spaces + text if panel.numeric[index] else text + spaces

    if any(panel.headings):
        headings = dict(enumerate(panel.headings))
        yield from (Text(line, "bold") for line in lines(headings, from_bottom=True))
        yield Text("─" * total_width(panel.widths))
    for row in panel.rows:
        fits = {index: longest_piece(row[index], cell_len) <= widths[index] for index in widths}
        for do_fit, indices in itertools.groupby(widths, fits.get):
            cells = {index: row[index] for index in indices}
            if do_fit:
                yield from map(Text, filter(None, lines(cells)))
                continue
            # A formula that is too long for its column gets a line to itself.
            for index, cell in cells.items():
                indent = " " * GAP * bool(index and cell_len(cell) not in (width - 1, width))
                yield from (Text(indent + e) for e in wrap(cell, width - len(indent), cell_len))
