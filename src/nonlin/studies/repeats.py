"""Detecting duplicate rows and ID columns. Either would leak the test data."""

import re
from collections.abc import Collection

import numpy as np

from nonlin.studies.columns import is_text

_ID_NAME = re.compile(r"|index|unnamed: 0|__index_level_0__|(.*[\W_])?id")
# Rows are copies if they match this many times more often than independent columns would.
_BEYOND_CHANCE = 100


def first_equal_row(columns: Collection[np.ndarray]) -> np.ndarray:
    """For each row, the index of the first row that equals it in every column."""
    rows = len(next(iter(columns)))
    codes = np.zeros(rows, np.int64)
    for column in columns:
        pairs = codes * rows + np.unique(column, return_inverse=True)[1]
        _, firsts, codes = np.unique(pairs, return_index=True, return_inverse=True)
        if len(firsts) == rows:
            break
    return firsts[codes]


def has_copies(columns: Collection[np.ndarray], firsts: np.ndarray) -> bool:
    """Whether rows repeat, and not merely because their columns have few values."""
    if not (observed := _chance_of_a_match(firsts)):
        return False
    return bool(observed > _BEYOND_CHANCE * np.prod([*map(_chance_of_a_match, columns)]))


def _chance_of_a_match(column: np.ndarray) -> float:
    counts = np.unique(column, return_counts=True)[1]
    return float((counts * (counts - 1.0)).sum()) / (len(column) * (len(column) - 1))


def identifies_rows(name: str, column: np.ndarray) -> bool:
    """Whether the column is an ID. In a table that was ever sorted, an ID leaks the target."""
    if is_text(column):
        return 2 * len(set(column)) > len(column)
    known = column[~np.isnan(column)]
    values = np.unique(known)
    if 2 * len(values) <= len(column):
        return False
    is_distinct = len(values) == len(known)
    if is_distinct and _ID_NAME.fullmatch(name.casefold()):
        return True
    if (values % 1).any() or np.abs(values).max() >= 2**62:
        return False
    steps = np.diff(known)
    # The count may restart where tables were concatenated.
    if np.mean(np.abs(steps) == 1) > 0.9 and abs(np.sign(steps).mean()) > 0.9:
        return True
    # Measured values that lay so close together would repeat.
    gaps = np.diff(values.astype(np.int64))
    is_dense = len(values) > 20 * np.median(gaps) / np.gcd.reduce(gaps)
    return is_distinct and bool(is_dense or (steps > 0).all() or (steps < 0).all())
