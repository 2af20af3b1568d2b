"""Deciding whether a column holds numbers or categories, and refusing one that is unclear."""

import re
from typing import Any

import numpy as np
import torch

_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "?", "-", "<na>", "nat"}
_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)")
_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+(e[-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
# A number with grouped digits, a currency, a per cent sign or a unit, or a negative in brackets.
_DRESSED = re.compile(r"['(+\-−$€£¥ ]*\d[\d,.'’ \xa0\u202f]*([)%$€£¥-]*| [a-zµ°]{1,3})")


def as_array(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        return (values.double() if values.is_floating_point() else values).numpy()
    if isinstance(values, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(values), None, values.data)  # type: ignore[call-overload]
    return np.asarray(values.toarray() if hasattr(values, "toarray") else values)


def read_column(name: str, cells: Any, categorical: bool = False) -> np.ndarray:
    """float64 with NaN where a value is missing, or objects: text in lower case, "" if missing."""
    array = np.asarray(cells)
    if array.dtype.kind == "c":
        raise ValueError(f"Column {name!r} has complex numbers. Give it as two real columns.")
    if array.dtype.kind in "biuf" and not categorical:
        return _finite(name, array.astype(np.float64))
    texts = ["" if cell is None else str(cell).strip().casefold() for cell in array]
    texts = ["" if text in _MISSING else text for text in texts]
    distinct = set(texts) - {""}
    if categorical or not _looks_numeric(texts, distinct):
        return np.array(texts, dtype=object)
    if _has_decimal_commas(distinct):
        texts = [text.replace(",", ".") for text in texts]
    for row, text in enumerate(texts):
        if text and not _NUMBER.fullmatch(text):
            raise ValueError(
                f"Column {name!r} looks like numbers, but data row {row + 1} has "
                f"{str(array[row])[:40]!r}. Write plain numbers such as 1234.5 and leave missing "
                "ones empty, or name the column as categorical or to be ignored."
            )
    return _finite(name, np.array([float(text or "nan") for text in texts]))


def is_text(column: np.ndarray) -> bool:
    return column.dtype == object


def is_missing(column: np.ndarray) -> np.ndarray:
    return column == "" if is_text(column) else np.isnan(column)


def _looks_numeric(texts: list[str], distinct: set[str]) -> bool:
    """Most cells, or most distinct values, since one word may stand for many missing numbers."""
    patterns = (_NUMBER, _DECIMAL_COMMA, _DRESSED)
    numeric = {text for text in distinct if any(each.fullmatch(text) for each in patterns)}
    cells = [text in numeric for text in texts if text]
    return 2 * len(numeric) > len(distinct) or 2 * sum(cells) > len(cells)


def _has_decimal_commas(distinct: set[str]) -> bool:
    """1,234 alone could be either; beside 1,5 it cannot."""
    commas = [text for text in distinct if _DECIMAL_COMMA.fullmatch(text)]
    return not all(map(_THOUSANDS.fullmatch, commas)) and not any("." in t for t in distinct)


def _finite(name: str, values: np.ndarray) -> np.ndarray:
    if (rows := np.flatnonzero(np.abs(values) > 1e150)).size:
        raise ValueError(
            f"Column {name!r} has {values[rows[0]]} in data row {rows[0] + 1}. "
            "Replace it with a number of ordinary size, or mark it as missing."
        )
    return values
