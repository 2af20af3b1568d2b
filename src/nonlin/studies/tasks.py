"""Which task a user's arguments describe."""

import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from nonlin.studies.dataset import make_dataset
from nonlin.studies.function_task import FunctionTask
from nonlin.studies.reading import TABLE_SUFFIXES, read_table, read_text
from nonlin.studies.table_task import TableTask
from nonlin.studies.task import Task
from nonlin.studies.text_task import TextTask


def make_task(data: Any, y: Any, options: dict[str, Any]) -> Task:
    if callable(data):
        (own,) = _shared_out("A function", y, options, FunctionTask)
        return FunctionTask(data, **own)
    if not isinstance(data, str | os.PathLike):
        if data is None and y is None:
            data, y = spirals()
        columns, own = _shared_out("A table", None, options, make_dataset, TableTask)
        return TableTask(make_dataset(data, y, **columns), **own)
    path = Path(data)
    if "target" in options or path.suffix.lower() in TABLE_SUFFIXES:
        steps = read_table, make_dataset, TableTask
        reading, columns, own = _shared_out("A table's file", y, options, *steps)
        return TableTask(make_dataset(read_table(path, **reading), **columns), **own)
    reading, own = _shared_out("A text file", y, options, read_text, TextTask)
    return TextTask(read_text(path, **reading), **own)


def spirals(rows: int = 3000) -> tuple[np.ndarray, np.ndarray]:
    """The bundled task: which of two noisy, interleaved spirals is a point on?"""
    random = np.random.RandomState(0)
    arm, radius = np.arange(rows) % 2, np.sqrt(random.uniform(size=rows))
    points = radius * np.exp(1j * np.pi * (5 * radius + arm))
    return np.stack([points.real, points.imag], 1) + random.normal(0, 0.035, (rows, 2)), arm


def _shared_out(
    what: str, y: Any, options: dict[str, Any], *takers: Callable[..., Any]
) -> list[dict[str, Any]]:
    """The options that each function takes after its data. One that none takes is an error."""
    names = [[n for n in [*inspect.signature(each).parameters][1:] if n != "y"] for each in takers]
    known = [name for each in names for name in each]
    for name in [*options, *([] if y is None else ["y"])]:
        if name not in known:
            raise ValueError(f"{what} takes no {name!r}. Its options are {', '.join(known)}.")
    return [{name: options[name] for name in each if name in options} for each in names]
