"""A table's validated features and target, from arrays or from named columns."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from nonlin.studies.categories import RARE, class_labels, merged_spellings
from nonlin.studies.checks import listed, one_of
from nonlin.studies.columns import (
    any_decimal_commas,
    as_array,
    casefolded,
    is_missing,
    is_text,
    read_column,
)
from nonlin.studies.dates import as_seconds
from nonlin.studies.delimited import Columns
from nonlin.studies.repeats import first_equal_row, has_copies, identifies_rows

MIN_ROWS, MAX_CLASSES = 50, 1000


@dataclass(frozen=True)
class Dataset:
    features: dict[str, np.ndarray]
    # Class numbers from 0, or the values to predict.
    target: np.ndarray
    classes: int | None
    notes: list[str]
    # Rows with the same number stay on one side of the split. Times are numbered in their order.
    groups: np.ndarray | None = None
    split_by: Literal["row", "distinct row", "group", "time"] = "row"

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
    numeric: Iterable[str] = (),
    group: Any = None,
    time: Any = None,
) -> Dataset:
    """`group` and `time` are each a column's name, or a value for every row."""
    if kind is not None:
        one_of("kind", kind, ("classification", "regression"))
    if group is not None and time is not None:
        raise ValueError("Split by group or by time, not both.")
    file = data if isinstance(data, Columns) else Columns()
    cells, notes = _named_columns(data), [*file.notes]
    as_text, as_numbers, left_out = (
        {_find(name, cells) for name in listed(names)} for names in (categorical, numeric, ignore)
    )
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

    labels = read_column(name, y, name in as_text, has_commas, file.lines)
    if is_text(labels):
        labels, remarks = class_labels(name, labels, name in as_text)
        notes += remarks
    kept = ~is_missing(labels)
    if not kept.all():
        notes.append(f"Left out {(~kept).sum():,} rows that have no {name}.")
    _check_rows(kept.sum(), f"have a value for {name!r}")
    values, classes = _target(name, labels[kept], kind)
    if classes and (rare := labels[kept][np.bincount(values)[values] < RARE]).size:
        notes.append(
            f"Classes with under {RARE} rows, perhaps misspelt: {np.unique(rare).tolist()!r:.200}"
        )
    split_by: Any = "group" if time is None else "time"
    given = group if time is None else time
    groups = None if given is None else _groups(split_by, given, cells, kept)

    features = {
        other: read_column(other, column, other in as_text, has_commas, file.lines)[kept]
        for other, column in cells.items()
        if other not in left_out
    }
    for other in _identifiers(features, as_text | as_numbers):
        option = "categorical" if is_text(features.pop(other)) else "numeric"
        notes.append(
            f"Left out the column {other!r}, which differs from row to row like an ID. "
            f"To keep it, name it in {option}."
        )
    if not features:
        raise ValueError(" ".join([f"No column is left to predict {name!r} from.", *notes]))
    for other, column in features.items():
        if is_text(column):
            if other in as_numbers:
                raise ValueError(f"Column {other!r} is named in numeric, but holds text.")
            features[other] = merged_spellings(
                other, column, values, bool(classes), other in as_text
            )
    dataset = Dataset(features, values, classes, notes)
    if groups is None:
        return _with_identical_rows_together(dataset)
    return _without_copies(replace(dataset, split_by=split_by), groups)


def _check_rows(count: int, what: str) -> None:
    if count < MIN_ROWS:
        raise ValueError(
            f"Too few rows: {count} {what}, and training, validation and test need at least "
            f"{MIN_ROWS} between them."
        )


def _groups(option: str, given: Any, cells: dict[str, np.ndarray], kept: np.ndarray) -> np.ndarray:
    """The index of each kept row's group or time. A named column is removed from `cells`."""
    is_name = isinstance(given, str | int)
    name = _find(given, cells) if is_name else option
    column = cells.pop(name) if is_name else as_array(given)
    if column.shape != kept.shape:
        raise ValueError(f"{option} needs a column's name, or one value for each of the rows.")
    column = read_column(name, column, categorical=option == "group")[kept]
    if is_text(column):
        column = (
            as_seconds(name, column)
            if option == "time"
            else np.frompyfunc(casefolded, 1, 1)(column)
        )
    if (missing := is_missing(column)).any():
        row = np.flatnonzero(kept)[missing][0] + 1
        raise ValueError(f"Data row {row} has no {name!r}, which the split by {option} needs.")
    return np.unique(column, return_inverse=True)[1]


def _identifiers(features: dict[str, np.ndarray], declared: set[str]) -> list[str]:
    if not features:
        return []
    firsts = first_equal_row(features.values())
    # A copied row repeats its ID too.
    rows = np.unique(firsts) if has_copies(features.values(), firsts) else slice(None)
    return [
        name
        for name, column in features.items()
        if name not in declared and len(column[rows]) >= MIN_ROWS
        if identifies_rows(name, column[rows])
    ]


def _with_identical_rows_together(dataset: Dataset) -> Dataset:
    columns = dataset.features.values()
    firsts = first_equal_row(columns)
    distinct, groups = np.unique(firsts, return_inverse=True)
    if len(distinct) == len(firsts):
        return dataset
    if len(distinct) >= MIN_ROWS or has_copies(columns, firsts):
        _check_rows(len(distinct), "are distinct (the rest are duplicates)")
        return replace(dataset, groups=groups, split_by="distinct row")
    note = (
        f"The inputs take only {len(distinct)} distinct values, so identical rows are on every "
        "side of the split, and the scores say nothing about other inputs."
    )
    return replace(dataset, notes=[*dataset.notes, note])


def _without_copies(dataset: Dataset, groups: np.ndarray) -> Dataset:
    """Keep a row that occurs in several groups, or at several times, only in the first."""
    firsts = first_equal_row(dataset.features.values())
    earliest = groups.copy()
    np.minimum.at(earliest, firsts, groups)
    kept = groups == earliest[firsts]
    if kept.all() or not has_copies(dataset.features.values(), firsts):
        return replace(dataset, groups=groups)
    _check_rows(kept.sum(), "are not identical to others")
    note = f"Left out {(~kept).sum():,} rows identical to those of another {dataset.split_by}."
    return replace(
        dataset,
        features={name: column[kept] for name, column in dataset.features.items()},
        target=dataset.target[kept],
        notes=[*dataset.notes, note],
        groups=np.unique(groups[kept], return_inverse=True)[1],
    )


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
    alike = [each for each in columns if casefolded(each) == casefolded(name)]
    if len(alike) != 1:
        raise ValueError(f"No column is called {name!r}. {_choices(columns)}")
    return alike[0]


def _choices(columns: Mapping[str, Any]) -> str:
    names = [repr(name[:60]) for name in columns]
    shown = names if len(names) <= 100 else [*names[:50], "...", *names[-50:]]
    return f"The columns are {', '.join(shown)}."


def _target(name: str, labels: np.ndarray, kind: str | None) -> tuple[np.ndarray, int | None]:
    values, codes = np.unique(labels, return_inverse=True)
    if len(values) == 1:
        raise ValueError(f"{name!r} has only one class or value, {values.tolist()[0]!r}.")
    if kind == "regression" and is_text(labels):
        raise ValueError(f"Regression needs numbers, but {name!r} has text such as {values[0]!r}.")
    if kind == "regression" or (kind is None and not _are_classes(values, len(labels))):
        return labels, None
    if len(values) > min(MAX_CLASSES, len(labels) // 5):
        raise ValueError(
            f"{name!r} has {len(values):,} classes in {len(labels):,} rows. Classification needs "
            f"5 rows for each on average, and at most {MAX_CLASSES:,}. Is it the right column, "
            "or is the kind regression?"
        )
    if is_text(values):  # Class numbers do not depend on letter case.
        codes = np.argsort(np.argsort([*map(casefolded, values)], kind="stable"))[codes]
    return codes, len(values)


def _are_classes(values: np.ndarray, rows: int) -> bool:
    """True for text, for a few integers, or for consecutive codes from 0 or 1 with many rows."""
    if is_text(values):
        return True
    are_codes = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    is_few = len(values) <= min(20, rows // 5) or (are_codes and len(values) ** 2 <= rows)
    return bool(is_few and (values % 1 == 0).all())
