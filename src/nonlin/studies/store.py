"""Finished runs in an SQLite file. docs/compare.md gives the format."""

import json
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from nonlin.studies.task import Result, Run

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
    """Refuse to mix results that do not compare."""
    differences = [
        f"other {name}" if name == "data" else
        "another function" if name == "function" else
        f"{name} {stored.get(name)}, not {settings.get(name)}"
        for name in (["task"] if stored.get("task") != settings["task"] else stored | settings)
        if stored.get(name) != settings.get(name)
    ]  # fmt: skip
    if differences:
        raise ValueError(
            f"{place} was made with {'; '.join(differences)}. "
            "Use the same data and settings, or start a new one."
        )


class Store:
    """Without a path it lives in memory."""

    def __init__(self, path: str | os.PathLike[str] | None, settings: dict[str, Any]) -> None:
        self.path = None if path is None else os.path.abspath(path)
        self.settings = {"recipe": RECIPE, **settings}
        with self._plain_errors():
            self._database = sqlite3.connect(self.path or ":memory:", timeout=60)
        try:
            with self._plain_errors(), self._database:
                self._open()
        except BaseException:
            self.close()
            raise

    def _open(self) -> None:
        execute = self._database.execute
        execute("PRAGMA trusted_schema = OFF")
        execute("BEGIN IMMEDIATE")  # Two processes may start at once.
        if not execute("SELECT 1 FROM sqlite_master").fetchone():
            for statement in _SCHEMA:
                execute(statement)
            for name, value in self.settings.items():
                execute("INSERT INTO settings VALUES (?, ?)", (name, json.dumps(value)))
        if execute("PRAGMA application_id").fetchone() != (APPLICATION_ID,):
            raise ValueError(f"{self.path} is some other database, not a store of nonlin's.")
        if (version := execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
            raise ValueError(
                f"{self.path} has format {version}, and this nonlin reads up to {FORMAT}. Upgrade."
            )
        stored = {name: json.loads(value) for name, value in execute("SELECT * FROM settings")}
        check_same(f"The store {self.path}", stored, self.settings)

    def find(self, run: Run) -> Result | None:
        with self._plain_errors():
            row = self._database.execute(_FIND, _key(run)).fetchone()
            return None if row is None else _result(**json.loads(row[0]))

    def add(self, runs: Sequence[Run], results: Sequence[Result]) -> None:
        texts = [json.dumps(asdict(result)) for result in results]
        # JSON has no NaN, so it is kept as null.
        strict = [json.dumps(json.loads(text, parse_constant=lambda _: None)) for text in texts]
        rows = [(*_key(run), text) for run, text in zip(runs, strict, strict=True)]
        with self._plain_errors(), self._database:
            self._database.executemany("INSERT OR IGNORE INTO runs VALUES (?,?,?,?,?,?,?)", rows)

    def close(self) -> None:
        self._database.close()

    @contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, json.JSONDecodeError, TypeError) as error:
            raise OSError(f"Cannot use the store {self.path}: {error}.") from error


def _key(run: Run) -> tuple[Any, ...]:
    who = run.contestant
    return who.name, who.definition, run.seed, run.lr, run.share, int(run.tested)


def _result(test: list[Any], curve: list[Any], **others: Any) -> Result:
    def number(value: float | None) -> float:
        return float("nan" if value is None else value)

    points = [(step, number(loss)) for step, loss in curve]
    return Result(test=list(map(number, test)), curve=points, **others)
