"""Deciding whether a column holds numbers or categories, and refusing one that is unclear."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from nonlin.studies.dates import DATE

# How Python, pandas and spreadsheets write a missing value.
_ABSENT = {"", "nan", "NaN", "<NA>", "NaT", "#N/A"}
# How people write one, in any letter case. In a text column, these may be categories.
MISSING_MARKS = {"na", "n/a", "null", "?", "-", *map(str.lower, _ABSENT)}
_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)")
_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+(e[-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[,.]\d{3}")
_HUNDREDS = re.compile(r"[-+]?[1-9]\d\d")
# A number with grouped digits, a currency, a per cent sign or a unit, or a negative in brackets.
_FORMATTED = re.compile(r"['(+\-−$€£¥ ]*\d[\d,.'’ ]*([)%$€£¥-]*| [a-zμ°]{1,3})")
_NUMBER_LIKE = re.compile("|".join(each.pattern for each in (_NUMBER, _DECIMAL_COMMA, _FORMATTED)))


def as_array(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        return (values.double() if values.is_floating_point() else values).numpy()
    if isinstance(values, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(values), None, values.data)  # type: ignore[call-overload]
    return np.asarray(values.toarray() if hasattr(values, "toarray") else values)


def normalised(text: object) -> str:
    """The text with normalised whitespace and Unicode form."""
    return " ".join(unicodedata.normalize("NFC", str(text)).split())


def casefolded(text: object) -> str:
    """Like `normalised`, and ignoring letter case."""
    return normalised(text).casefold()


def read_column(
    name: str,
    cells: Any,
    categorical: bool = False,
    has_decimal_commas: bool = False,
    lines: Sequence[int] = (),
) -> np.ndarray:
    """A float64 array with NaN for missing values, or an array of strings with "" for them.

    `has_decimal_commas` says that the table has decimal commas, so a point may group thousands.
    `lines` has each cell's line in its file.
    """
    array = np.asarray(cells)
    if array.dtype.kind == "c":
        raise ValueError(f"Column {name!r} has complex numbers. Give it as two real columns.")
    if array.dtype.kind in "biuf" and not categorical:
        return _finite(name, array.astype(np.float64))
    written = ["" if cell is None else str(cell) for cell in array]
    texts = {cell: casefolded(cell).replace("−", "-") for cell in dict.fromkeys(written)}
    texts = {cell: text for cell, text in texts.items() if text not in MISSING_MARKS}
    if categorical or not _looks_numeric(written, texts):
        spelt = {cell: normalised(cell) for cell in set(written) if cell.strip() not in _ABSENT}
        return np.array([spelt.get(cell, "") for cell in written], dtype=object)

    if _has_decimal_commas(texts.values()):
        texts = {cell: text.replace(",", ".") for cell, text in texts.items()}
        unclear = []
    else:
        unclear = _grouped_by_points(texts, has_decimal_commas)
    unclear += [cell for cell, text in texts.items() if not _NUMBER.fullmatch(text)]
    if unclear:
        row = written.index(unclear[0])
        line = f"in line {lines[row]} " if lines else ""
        raise ValueError(
            f"Column {name!r} looks like numbers, but {line}data row {row + 1} has "
            f"{unclear[0][:40]!r}, which is not a plain number or may have grouped thousands. "
            "Write numbers as 1234.5 and leave missing ones empty, or name the column in "
            "categorical or ignore."
        )
    return _finite(name, np.array([float(texts.get(cell, "nan")) for cell in written]))


def any_decimal_commas(columns: Iterable[np.ndarray]) -> bool:
    """Whether any column has decimal commas in its first 100 rows."""
    heads = (
        [str(cell) for cell in column[:100]] for column in columns if column.dtype.kind in "OU"
    )
    return any(map(_has_decimal_commas, heads))


def is_text(column: np.ndarray) -> bool:
    return column.dtype == object


def is_missing(column: np.ndarray) -> np.ndarray:
    return column == "" if is_text(column) else np.isnan(column)


def _looks_numeric(written: list[str], texts: dict[str, str]) -> bool:
    """Whether most distinct values, or most cells, are numbers. One word may fill many cells."""
    numeric = {c for c, t in texts.items() if _NUMBER_LIKE.fullmatch(t) and not DATE.fullmatch(t)}
    if 2 * len(numeric) > len(texts):
        return True
    return 2 * sum(cell in numeric for cell in written) > sum(cell in texts for cell in written)


def _has_decimal_commas(texts: Collection[str]) -> bool:
    """1,234 alone is ambiguous, but a column that also has 1,5 is not."""
    if any("." in text for text in texts):
        return False
    return any(_DECIMAL_COMMA.fullmatch(t) and not _THOUSANDS.fullmatch(t) for t in texts)


def _grouped_by_points(texts: dict[str, str], has_decimal_commas: bool) -> list[str]:
    """The cells such as 8.371 whose point may separate thousands.

    That is so if every cell with a point has this form, and the table has decimal commas or the
    column has a number such as 950.
    """
    pointed = [cell for cell, text in texts.items() if "." in text]
    if not all(_THOUSANDS.fullmatch(texts[cell]) for cell in pointed):
        return []
    return pointed if has_decimal_commas or any(map(_HUNDREDS.fullmatch, texts.values())) else []


def _finite(name: str, values: np.ndarray) -> np.ndarray:
    if (rows := np.flatnonzero(np.abs(values) > 1e150)).size:
        raise ValueError(
            f"Column {name!r} has {values[rows[0]]} in data row {rows[0] + 1}. "
            "Replace it with a number of ordinary size, or mark it as missing."
        )
    return values
