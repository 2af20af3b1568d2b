"""Resuming, and what a store refuses."""

import functools
import runpy
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import nonlin
from nonlin.studies.store import Store
from support.studies import QUICK, blobs, scores

pytestmark = pytest.mark.cpu_only

compare = functools.partial(nonlin.compare, activations=["relu", "tanh"], **QUICK)

KILLED = """
import os, sys, nonlin

def train(activation, seed, lr):
    if seed == 2 and activation is nonlin.tanh and "die" in sys.argv:
        os._exit(9)
    print(activation.name, seed, flush=True)
    return seed

nonlin.compare(train, activations=["relu", "tanh"], seeds=4, lrs=[1], store="runs.db",
               higher_is_better=True)
"""


def execute(path, script):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)


def test_an_interrupted_study_loses_and_repeats_nothing(tmp_path, trained, monkeypatch):
    expected, add = scores(compare(*blobs())), Store.add

    def add_and_interrupt(*arguments):
        add(*arguments)
        raise KeyboardInterrupt

    trained.clear()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Store, "add", add_and_interrupt)
        compare(*blobs(), store=tmp_path / "runs.db")
    assert len(trained) == 2
    assert scores(compare(*blobs(), store=tmp_path / "runs.db")) == expected
    assert len(trained) == 4


def test_a_killed_process_loses_and_repeats_nothing(tmp_path, monkeypatch, capsys):
    (tmp_path / "study.py").write_text(KILLED)
    monkeypatch.chdir(tmp_path)
    first = subprocess.run([sys.executable, "study.py", "die"], capture_output=True, text=True)
    assert first.returncode == 9
    assert first.stdout.splitlines() == [*(f"relu {i}" for i in range(4)), "tanh 0", "tanh 1"]
    runpy.run_path(str(tmp_path / "study.py"))
    assert capsys.readouterr().out == "tanh 2\ntanh 3\n"


def test_a_study_grows_and_tells_a_namesake_apart(tmp_path, trained):
    compare(*blobs(), store=tmp_path / "runs.db")
    trained.clear()
    compare(
        *blobs(), store=tmp_path / "runs.db", activations={"relu": "relu", "tanh": "gelu"}, seeds=3
    )
    found = [(run.candidate.activation.name, run.seed) for run in trained]
    assert found == [("relu", 2), ("gelu", 0), ("gelu", 1), ("gelu", 2)]


def test_other_data_or_settings_are_refused(tmp_path):
    (x, y), store = blobs(), tmp_path / "runs.db"
    compare(x, y, store=store)
    before = store.read_bytes()
    with pytest.raises(ValueError, match="made with steps 20, not 21"):
        compare(x, y, store=store, steps=21)
    with pytest.raises(ValueError, match="made with other data"):
        compare(x, 1 - y, store=store)
    with pytest.raises(ValueError, match=r"split by distinct row .*not by time"):
        compare(x, y, store=store, time=range(120))
    with pytest.raises(ValueError, match="task table, not function"):
        nonlin.compare(max, higher_is_better=True, store=store)
    assert store.read_bytes() == before


def test_another_function_is_refused(tmp_path):
    def train(activation, seed, lr, width):
        return width

    study = functools.partial(
        nonlin.compare, higher_is_better=True, seeds=2, lrs=1, store=tmp_path / "runs.db"
    )
    study(functools.partial(train, width=1))
    for other in (functools.partial(train, width=2), lambda *_: 1):
        with pytest.raises(ValueError, match="another function"):
            study(other)


def test_a_function_may_count_its_calls_or_vouch_for_an_edit(tmp_path):
    calls = 0

    def train(activation, seed, lr):
        nonlocal calls
        return (calls := calls + 1)

    study = functools.partial(nonlin.compare, higher_is_better=True, seeds=2, lrs=1)
    assert scores(study(train, store=tmp_path / "a")) == scores(study(train, store=tmp_path / "a"))
    study(lambda *_: 1, store=tmp_path / "b", version="1")
    study(train, store=tmp_path / "b", version="1")
    assert calls == 10


def test_a_file_that_is_no_store_is_left_alone(tmp_path):
    execute(tmp_path / "other.db", "CREATE TABLE mine (a)")
    (tmp_path / "notes.txt").write_text("Not a database at all. " * 9)
    for name, message in (("other.db", "some other database"), ("notes.txt", "not a database")):
        before = (tmp_path / name).read_bytes()
        with pytest.raises((ValueError, OSError), match=message):
            compare(*blobs(), store=tmp_path / name)
        assert (tmp_path / name).read_bytes() == before


def test_format_1_still_opens_and_a_later_one_is_refused(tmp_path, trained):
    """Never write this fixture again. A new format gets one of its own."""
    store = tmp_path / "runs.db"
    execute(store, Path(__file__).with_name("store_format_1.sql").read_text())
    report = compare(*blobs(), store=store)
    assert not trained
    assert {each.name: each.test for each in report.entries} == pytest.approx(
        {"relu": 33 / 48, "tanh": 30 / 48}
    )
    assert "identical rows on both sides" in report.warnings[0]
    assert len(compare(*blobs(), store=store, seeds=3).entries[0].test_by_seed) == 3
    assert len(trained) == 2
    execute(store, "PRAGMA user_version = 99")
    with pytest.raises(ValueError, match="has format 99"):
        compare(*blobs(), store=store)


def test_progress_goes_to_stderr(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    compare(*blobs(), progress=True)
    shown = capsys.readouterr()
    assert "4/4" in shown.err
    assert not shown.out
