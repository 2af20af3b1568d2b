"""Fitting a table into a width, in characters, without breaking a number or a formula."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from nonlin.display.table import Table, printable

GAP = 2
# Sentences are not squeezed into a column narrower than this.
_MIN_PROSE_WIDTH = 24
_OPERATOR = r"(?:[-+*/=<>·×±≤≥&→]|\*\*|[<>=!]=)"
# No line may break next to an operator, or inside a quantity such as "3 ms" or "1 to 2".
_NO_END = re.compile(rf"(?:^| ){_OPERATOR}$|\d to$|^(?:\w+ = \S+; ?)+$")
_NO_START = re.compile(rf"{_OPERATOR}$")
_AFTER_NUMBER = re.compile(r"(?:to|[nµm]?s|[kKMGT]?i?B(?:/s)?|ulp)[.,;)]*$")
_CALL = re.compile(r"\w\(|\([^()]* [-+*/<>] ")


class Panel(NamedTuple):
    """Some of a table's columns, as text."""

    headings: list[str]
    rows: list[list[str]]
    numeric: list[bool]
    widths: list[int]


def pieces(line: str) -> list[str]:
    """Split a line into words, but keep a formula, an interval or a number with its unit whole."""
    found: list[str] = []
    for word in line.split(" "):
        if found and _continues(found[-1], word):
            found[-1] += f" {word}"
        else:
            found.append(word)
    return found


def _continues(piece: str, word: str) -> bool:
    return bool(
        _NO_END.search(piece)
        or _NO_START.match(word)
        or (piece[-1:].isdigit() and _AFTER_NUMBER.match(word))
        or (piece.count("(") > piece.count(")") and _CALL.search(piece))
    )


def wrap(text: str, width: int, length: Callable[[str], int] = len) -> list[str]:
    """Wrap between `pieces`. A piece longer than a line breaks at a semicolon, else at a space."""
    lines: list[str] = []
    for paragraph in text.split("\n"):
        first = len(lines)
        words = pieces(paragraph)
        for space in ("(?<=;) ", " "):
            words = [e for w in words for e in (re.split(space, w) if length(w) > width else [w])]
        for word in words:
            if len(lines) > first and length(f"{lines[-1]} {word}") <= width:
                lines[-1] += f" {word}"
            else:
                lines += _folded(word, width, length)
    return lines


def _folded(word: str, width: int, length: Callable[[str], int]) -> list[str]:
    parts = [""]
    for character in word:
        if parts[-1] and length(parts[-1] + character) > width:
            parts.append("")
        parts[-1] += character
    return parts


def longest_piece(text: str, length: Callable[[str], int] = len) -> int:
    return max(length(piece) for line in text.split("\n") for piece in pieces(line))


def panels(
    table: Table, width: int, length: Callable[[str], int] = len, narrowest: int = 1
) -> list[Panel]:
    """Split a table's columns into as many panels as it takes to fit the width.

    Each panel repeats the leading columns that identify a row. A column need not fit a piece that
    is longer than a quarter of the width, but is then at least `narrowest` wide.
    """
    headings, rows = [*map(printable, table.columns)], table.text_rows()
    if not rows or not headings:
        return []
    least, most = [], []
    for heading, *cells in zip(headings, *rows, strict=True):
        longest = max(length(line) for cell in cells for line in cell.split("\n"))
        needed = [longest_piece(text, length) for text in (heading, *cells)]
        is_prose = any(len(pieces(cell)) > 1 for cell in cells)
        floor = min(longest, _MIN_PROSE_WIDTH, width // 3) if is_prose else 1
        least.append(max(1, floor, *(each if each <= width // 4 else narrowest for each in needed)))
        most.append((max(least[-1], *needed), max(least[-1], longest, length(heading))))

    keys = 1
    while (
        len({tuple(row[:keys]) for row in rows}) < len(rows)
        and keys < len(least) - 1
        and total_width([*least[: keys + 1], max(least[keys + 1 :])]) <= width
    ):
        keys += 1
    groups: list[dict[int, int]] = [dict(enumerate(least[:keys]))]
    for index in range(keys, len(least)):
        if total_width([*groups[-1].values(), least[index]]) > width:
            groups.append(dict(enumerate(least[:keys])))
        groups[-1][index] = least[index]

    found, numeric = [], table.numeric_columns()
    for group in groups:
        _widen(group, most, width)
        cut = [[row[index] for index in group] for row in rows]
        found.append(
            Panel(
                [headings[index] for index in group],
                [row for row in cut if group is groups[0] or any(row[keys:])],
                [numeric[index] for index in group],
                [*group.values()],
            )
        )
    return found


def _widen(group: dict[int, int], most: Sequence[tuple[int, int]], width: int) -> None:
    """Give spare width first to columns whose pieces do not fit, then evenly to wrapped text."""
    spare = width - total_width([*group.values()])
    for index in group:
        if (extra := most[index][0] - group[index]) <= spare:
            group[index] += extra
            spare -= extra
    while spare > 0 and (narrow := [index for index in group if group[index] < most[index][1]]):
        for index in narrow[:spare]:
            group[index] += 1
            spare -= 1


def total_width(widths: Sequence[int]) -> int:
    return sum(widths) + GAP * (len(widths) - 1)
