"""A table's features and target, checked, from arrays or from named columns."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nonlin.studies.checks import listed, one_of
from nonlin.studies.columns import (
    any_decimal_commas,
    as_array,
    folded,
    is_missing,
    is_text,
    read_column,
)

FEWEST_ROWS, MOST_CLASSES = 50, 1000
_RARE = 5
_ROW_NUMBERS = {"", "id", "index", "unnamed: 0", "__index_level_0__"}


@dataclass(frozen=True)
class Dataset:
    features: dict[str, np.ndarray]
    # Class numbers from 0, or the values to predict.
    target: np.ndarray
    classes: int | None
    notes: list[str]

    def digest(self) -> str:
        hashed = hashlib.sha256()
        for column in (*self.features.values(), self.target.astype(float)):
            if is_text(column):
                hashed.update(json.dumps(column.tolist()).encode())
            else:
                hashed.update(np.where(np.isnan(column), np.inf, column).astype("<f8").tobytes())
        return hashed.hexdigest()


def make_dataset(
    data: Any,
    y: Any = None,
    target: str | None = None,
    kind: str | None = None,
    categorical: Iterable[str] = (),
    ignore: Iterable[str] = (),
) -> Dataset:
    if kind is not None:
        one_of("kind", kind, ("classification", "regression"))
    cells, notes = _named_columns(data), []
    as_text = {_find(name, cells) for name in listed(categorical)}
    left_out = {_find(name, cells) for name in listed(ignore)}
    has_commas = any_decimal_commas(cells[each] for each in cells.keys() - as_text - left_out)
    if (y is None) == (target is None):
        raise ValueError(
            f"Name the target column or, with arrays, give y; not both. {_choices(cells)}"
        )
    name = "y" if target is None else _find(target, cells)
    y = _flat(y) if target is None else cells.pop(name)
    for other, column in cells.items():
        if len(column) != len(y):
            raise ValueError(f"Column {other!r} has {len(column)} rows, but {name} has {len(y)}.")

    labels = read_column(name, y, name in as_text, has_commas)
    kept = ~is_missing(labels)
    if not kept.all():
        notes.append(f"Left out {(~kept).sum():,} rows that have no {name}.")
    if kept.sum() < FEWEST_ROWS:
        raise ValueError(
            f"Too few rows: {kept.sum()} have a value for {name!r}, and training, validation and "
            f"test need at least {FEWEST_ROWS} between them."
        )
    features = {}
    for other in [other for other in cells if other not in left_out]:
        column = read_column(other, cells[other], other in as_text, has_commas)[kept]
        if other not in as_text and _names_the_rows(other, column):
            notes.append(
                f"Left out the column {other!r}, which differs from row to row like an ID."
            )
        else:
            features[other] = column
    if not features:
        raise ValueError(" ".join([f"No column is left to predict {name!r} from.", *notes]))
    values, classes = _target(name, labels[kept], kind)
    if classes and (rare := labels[kept][np.bincount(values)[values] < _RARE]).size:
        notes.append(
            f"Classes with under {_RARE} rows, perhaps misspelt: {np.unique(rare).tolist()!r:.200}"
        )
    return Dataset(features, values, classes, notes)


def _flat(y: Any) -> np.ndarray:
    array = as_array(y)
    if array.ndim == 0 or array.size != len(array):
        raise ValueError(
            f"y needs one class or number for each row, but has shape {array.shape}. "
            "To name a column, use target=."
        )
    return array.ravel()


def _named_columns(data: Any) -> dict[str, np.ndarray]:
    if isinstance(data, Mapping) or hasattr(data, "columns"):
        names = getattr(data, "column_names", None) or list(getattr(data, "columns", data))
        return {str(name): _flat(data[name]) for name in names}
    array = as_array(data)
    if array.ndim == 0 or array.size == 0:
        raise ValueError(f"The data must be rows of features, but got {data!r:.60}.")
    return {str(index): each for index, each in enumerate(array.reshape(len(array), -1).T)}


def _find(name: object, columns: Mapping[str, Any]) -> str:
    if str(name) in columns:
        return str(name)
    alike = [each for each in columns if folded(each) == folded(name)]
    if len(alike) != 1:
        raise ValueError(f"No column is called {name!r}. {_choices(columns)}")
    return alike[0]


def _choices(columns: Mapping[str, Any]) -> str:
    names = [repr(name[:60]) for name in columns]
    shown = names if len(names) <= 100 else [*names[:50], "...", *names[-50:]]
    return f"The columns are {', '.join(shown)}."


def _names_the_rows(name: str, column: np.ndarray) -> bool:
    """In a sorted table a row number would give the target away."""
    if is_text(column):
        return 2 * len(set(column)) > len(column)
    return name.casefold() in _ROW_NUMBERS and len(np.unique(column)) == len(column)


def _target(name: str, labels: np.ndarray, kind: str | None) -> tuple[np.ndarray, int | None]:
    values, codes = np.unique(labels, return_inverse=True)
    if len(values) == 1:
        raise ValueError(f"{name!r} has only one class or value, {values.tolist()[0]!r}.")
    if kind == "regression" and is_text(labels):
        raise ValueError(f"Regression needs numbers, but {name!r} has text such as {values[0]!r}.")
    if kind == "regression" or (kind is None and not _are_classes(values, len(labels))):
        return labels, None
    if len(values) > min(MOST_CLASSES, len(labels) // 5):
        raise ValueError(
            f"{name!r} has {len(values):,} classes in {len(labels):,} rows. Classification needs "
            f"5 rows for each on average, and at most {MOST_CLASSES:,}. Is it the right column, "
            "or is the kind regression?"
        )
    return codes, len(values)


def _are_classes(values: np.ndarray, rows: int) -> bool:
    """Text, a few whole numbers, or well-filled codes that count up from 0 or 1."""
    if is_text(values):
        return True
    are_codes = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    is_few = len(values) <= min(20, rows // 5) or (are_codes and len(values) ** 2 <= rows)
    return bool(is_few and (values % 1 == 0).all())
