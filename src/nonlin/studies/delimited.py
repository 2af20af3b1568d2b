"""Parsing a CSV file, skipping the titles and footers that people put around the table."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

# Ties go to the earlier separator, since numbers and names often contain commas.
_SEPARATORS = "\t;|,"
_SAMPLED_ROWS = 200
# The maximum number of title rows, and of footer rows.
_MARGIN = 20
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+")
_FOOTER_LABEL = re.compile(r"(grand )?(total|sum|mean|average)s?|.*\w:", re.IGNORECASE)
_RECTANGULAR = "Every row needs the same number of cells, between commas, semicolons, tabs or bars."
_QUOTING = 'A cell that holds a " goes in quotes, with each " inside it doubled.'


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> set[int]:
        return {index for index, cell in enumerate(self.cells) if cell.strip()}


class Columns(dict[str, np.ndarray]):
    """A file's cells by column, with each row's line and a note on what was skipped."""

    lines: Sequence[int] = ()
    notes: Sequence[str] = ()


def parse_table(text: str, file: str) -> Columns:
    separator = max(_SEPARATORS, key=lambda each: _fit(text, each))
    rows = list(_rows(text, separator, file))
    start = _find_header(rows, file)
    header, body = rows[start], rows[start + 1 :]
    # Rows may end in empty cells that the header lacks, or the other way round.
    width = max(header.filled) + 1

    skipped = [row for row in body if row.cells == header.cells]
    body = [row for row in body if row.cells != header.cells]
    for _ in range(_MARGIN):
        if body and _ends_in_footer(body, width):
            skipped.append(body.pop())
    for row in body:
        if len(row.cells) < width or "".join(row.cells[len(header.cells) :]).strip():
            raise ValueError(
                f"Line {row.line} of {file} has {len(row.cells)} cells, but the header in line "
                f"{header.line} names {width}. {_RECTANGULAR}"
            )
    lines = ", ".join(map(str, sorted(row.line for row in skipped)[:_MARGIN]))
    note = f"Skipped as a footer or a repeated header: line{'s' * (len(skipped) > 1)} {lines}."
    columns = Columns(_columns(header, body, file))
    columns.lines, columns.notes = [row.line for row in body], [note] if skipped else []
    return columns


def _rows(text: str, separator: str, file: str) -> Iterator[Row]:
    """The non-empty rows."""
    lines = (found[0] for found in re.finditer(r".*\n|.+", text))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if reader.line_num - line > 2 and _joins_rows(cells, separator):
                raise csv.Error(f"a quote joins it to the rows up to line {reader.line_num}")
            if "".join(cells).strip():
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"Cannot read line {line} of {file}: {error}. {_QUOTING}") from None


def _joins_rows(cells: list[str], separator: str) -> bool:
    """Whether stray quotes have joined several rows: each line has a full row's separators."""
    lines = filter(None, separator.join(cells).split("\n"))
    return len(cells) > 1 and all(line.count(separator) == len(cells) - 1 for line in lines)


def _fit(text: str, separator: str) -> int:
    """How many of the first rows the separator splits into the same number of cells."""
    widths: Counter[int] = Counter()
    with suppress(ValueError):
        for row in itertools.islice(_rows(text, separator, ""), _SAMPLED_ROWS):
            widths[len(row.cells)] += len(row.cells) > 1
    return max(widths.values(), default=0)


def _find_header(rows: list[Row], file: str) -> int:
    """The index of the first row that fills the table's columns. One column may have no name."""
    sample = rows[:_SAMPLED_ROWS]
    counts = Counter(index for row in sample for index in row.filled)
    usual = {index for index, count in counts.items() if 2 * count > len(sample)}
    for index, row in enumerate(rows[: _MARGIN + 1]):
        unnamed = usual - row.filled
        # A row with only two cells, such as "Exported:" and a date, is a title.
        if len(row.filled) >= (2 if unnamed <= {0} else 3) and len(unnamed) <= 1:
            return index
    raise ValueError(
        f"{file} has no row that names its columns, two or more, among the first {_MARGIN + 1}. "
        f"{_RECTANGULAR}"
    )


def _ends_in_footer(body: list[Row], width: int) -> bool:
    """Whether the last row is short, has one filled cell, or starts with a label like "Total"."""
    last = body[-1]
    if len(last.cells) < width or len(last.filled) == 1:
        return True
    column = min(last.filled)
    label = last.cells[column]
    return bool(_FOOTER_LABEL.fullmatch(label.strip())) and (
        sum(row.cells[column : column + 1] == [label] for row in body) == 1
    )


def _columns(header: Row, body: list[Row], file: str) -> dict[str, np.ndarray]:
    cells = itertools.zip_longest(header.cells, *(row.cells for row in body), fillvalue="")
    columns = [column for column in cells if any(map(str.strip, column))]
    names = [column[0].strip() for column in columns]
    if all(map(_NUMBER.fullmatch, names)) and names != [str(i) for i in range(len(names))]:
        raise ValueError(f"{file} has no header: its first row holds only numbers. Add names.")
    name, times = Counter(names).most_common(1)[0]
    if times > 1:
        raise ValueError(
            f"The header in line {header.line} of {file} has {name!r} {times} times. "
            "Give each column a name of its own."
        )
    return {name: np.array(each[1:], object) for name, each in zip(names, columns, strict=True)}
