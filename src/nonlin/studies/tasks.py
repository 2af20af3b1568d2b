"""Building the task that a user's arguments describe."""

import inspect
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nonlin.studies.dataset import Dataset, make_dataset
from nonlin.studies.function_task import FunctionTask
from nonlin.studies.reading import TABLE_SUFFIXES, read_table, read_text
from nonlin.studies.store import stored_settings
from nonlin.studies.table_task import TableTask
from nonlin.studies.task import Task
from nonlin.studies.text_task import TextTask


def make_task(
    data: Any, y: Any, options: dict[str, Any], store: str | os.PathLike[str] | None = None
) -> Task:
    if callable(data):
        (own,) = _split_options("A function", y, options, FunctionTask)
        return FunctionTask(data, **own)
    task: Task
    if not isinstance(data, str | os.PathLike):
        is_bundled = data is None and y is None
        data, y = spirals() if is_bundled else (data, y)
        columns, own = _split_options("A table", None, options, make_dataset, TableTask)
        task = TableTask(_as_stored(make_dataset(data, y, **columns), store), **own)
        task.name = (
            "the bundled spirals" if is_bundled else f"predicting {columns.get('target', 'y')}"
        )
        return task
    path = Path(data)
    if "target" in options or path.suffix.lower() in TABLE_SUFFIXES:
        steps = read_table, make_dataset, TableTask
        reading, columns, own = _split_options("A table's file", y, options, *steps)
        dataset = make_dataset(read_table(path, **reading), **columns)
        task = TableTask(_as_stored(dataset, store), **own)
    else:
        reading, own = _split_options("A text file", y, options, read_text, TextTask)
        task = TextTask(read_text(path, **reading), **own)
    task.name, task.file = path.name, path.absolute()
    return task


def _as_stored(dataset: Dataset, store: str | os.PathLike[str] | None) -> Dataset:
    """Keep splitting row by row if the store's runs did, so that new runs are comparable."""
    if dataset.split_by != "distinct row":
        return dataset
    if not (stored := stored_settings(store)) or "split" in stored:
        return dataset
    note = (
        "This store was made with identical rows on both sides of the split, which inflates the "
        "scores. A new store keeps them on one side."
    )
    return replace(dataset, groups=None, split_by="row", notes=[note, *dataset.notes])


def spirals(rows: int = 3000) -> tuple[np.ndarray, np.ndarray]:
    """The bundled task: which of two noisy, interleaved spirals is a point on?"""
    random = np.random.RandomState(0)
    arm, radius = np.arange(rows) % 2, np.sqrt(random.uniform(size=rows))
    points = radius * np.exp(1j * np.pi * (5 * radius + arm))
    return np.stack([points.real, points.imag], 1) + random.normal(0, 0.035, (rows, 2)), arm


def _split_options(
    what: str, y: Any, options: dict[str, Any], *functions: Callable[..., Any]
) -> list[dict[str, Any]]:
    """The options for each function, by its signature. An option that none takes is an error."""
    names = [
        [n for n in [*inspect.signature(each).parameters][1:] if n != "y"] for each in functions
    ]
    known = [name for each in names for name in each]
    for name in [*options, *([] if y is None else ["y"])]:
        if name not in known:
            raise ValueError(f"{what} takes no {name!r}. Its options are {', '.join(known)}.")
    return [{name: options[name] for name in each if name in options} for each in names]
