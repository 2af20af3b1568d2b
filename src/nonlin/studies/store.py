"""Finished runs in an SQLite file. docs/compare.md gives the format."""

import functools
import json
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict
from typing import Any

from nonlin.studies.task import Result, Run, Task

APPLICATION_ID = 0x6E6C696E  # "nlin"
FORMAT = 1
# Raise this when a change to training makes new runs unlike stored ones.
RECIPE = 1

_SCHEMA = (
    "CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL)",
    """CREATE TABLE runs (
        activation TEXT NOT NULL, definition TEXT NOT NULL, seed INTEGER NOT NULL,
        lr REAL NOT NULL, share REAL NOT NULL, tested INTEGER NOT NULL, result TEXT NOT NULL,
        PRIMARY KEY (activation, definition, seed, lr, share, tested))""",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)
_FIND = """SELECT result FROM runs
    WHERE (activation, definition, seed, lr, share, tested) = (?, ?, ?, ?, ?, ?)"""


def check_same(place: str, stored: dict[str, Any], settings: dict[str, Any]) -> None:
    """Raise if the stored settings differ, since their results would not be comparable."""
    differences = [
        f"other {name}" if name == "data" else
        "another function, or other values that it reads" if name == "function" else
        f"{name} {stored.get(name)}, not {settings.get(name)}"
        for name in (["task"] if stored.get("task") != settings.get("task") else stored | settings)
        if stored.get(name) != settings.get(name)
    ]  # fmt: skip
    if not differences:
        return
    advice = "Use the same data and settings, or start a new one."
    if (
        stored.get("function") != settings.get("function")
        and "function" in settings.keys() & stored
    ):
        advice += f" If its runs are still valid, pass version={stored.get('function')!r}."
    raise ValueError(f"{place} was made with {'; '.join(differences)}. {advice}")


def stored_settings(path: str | os.PathLike[str] | None) -> dict[str, Any]:
    """A store's settings, or {} if there is no valid store. `Store` reports the error."""
    if path is None or not os.path.isfile(path):
        return {}
    try:
        with closing(_connect(os.path.abspath(path))) as database:
            return _settings(database)
    except (sqlite3.Error, ValueError, TypeError):
        return {}


def _connect(path: str) -> sqlite3.Connection:
    database = sqlite3.connect(path, timeout=60)
    database.execute("PRAGMA trusted_schema = OFF")
    return database


def _settings(database: sqlite3.Connection) -> dict[str, Any]:
    return {name: json.loads(value) for name, value in database.execute("SELECT * FROM settings")}


class Store:
    """The finished runs of a task. Without a path, it is in memory and checks no settings."""

    def __init__(self, path: str | os.PathLike[str] | None, task: Task) -> None:
        self.path, self._task = None if path is None else os.path.abspath(path), task
        if self.path is not None:
            _ = self.settings  # If this raises, no file is created.
        with self._plain_errors():
            self._database = _connect(self.path or ":memory:")
        try:
            with self._plain_errors(), self._database:
                self._open()
        except BaseException:
            self.close()
            raise

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        return {"recipe": RECIPE, **self._task.settings}

    def _open(self) -> None:
        execute, settings = self._database.execute, self.settings if self.path else {}
        execute("BEGIN IMMEDIATE")  # Two processes may start at once.
        if not execute("SELECT 1 FROM sqlite_master").fetchone():
            for statement in _SCHEMA:
                execute(statement)
            for name, value in settings.items():
                execute("INSERT INTO settings VALUES (?, ?)", (name, json.dumps(value)))
        if execute("PRAGMA application_id").fetchone() != (APPLICATION_ID,):
            raise ValueError(f"{self.path} is some other database, not a nonlin store.")
        if (version := execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
            raise ValueError(
                f"{self.path} has format {version}, and this nonlin reads up to {FORMAT}. Upgrade."
            )
        check_same(f"The store {self.path}", _settings(self._database), settings)

    def find(self, run: Run) -> Result | None:
        with self._plain_errors():
            row = self._database.execute(_FIND, self._key(run)).fetchone()
            return None if row is None else _result(**json.loads(row[0]))

    def add(self, runs: Sequence[Run], results: Sequence[Result]) -> None:
        texts = [json.dumps(asdict(result)) for result in results]
        # JSON has no NaN, so it is kept as null.
        strict = [json.dumps(json.loads(text, parse_constant=lambda _: None)) for text in texts]
        rows = [(*self._key(run), text) for run, text in zip(runs, strict, strict=True)]
        with self._plain_errors(), self._database:
            self._database.executemany("INSERT OR IGNORE INTO runs VALUES (?,?,?,?,?,?,?)", rows)

    def close(self) -> None:
        self._database.close()

    def _key(self, run: Run) -> tuple[Any, ...]:
        candidate = run.candidate
        # Within one call, names are distinct.
        definition = candidate.definition if self.path else ""
        return candidate.name, definition, run.seed, run.lr, run.share, int(run.tested)

    @contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, json.JSONDecodeError, TypeError) as error:
            raise OSError(f"Cannot use the store {self.path}: {error}.") from error


def _result(test: list[Any], curve: list[Any], **others: Any) -> Result:
    def number(value: float | None) -> float:
        return float("nan" if value is None else value)

    points = [(step, number(loss)) for step, loss in curve]
    return Result(test=list(map(number, test)), curve=points, **others)
