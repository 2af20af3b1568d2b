import json

import pytest
from typer.testing import CliRunner

import nonlin
from nonlin.cli.app import app
from nonlin.studies.store import Store
from support.studies import QUICK, blobs

pytestmark = pytest.mark.cpu_only

BRIEF = ["--seeds", "2", "--lrs", "0.01", "--steps", "20"]


def run(command, *arguments):
    return CliRunner().invoke(app, [command, *BRIEF, *map(str, arguments)])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    rows = [f"{a};{b};{c};{label}" for (a, b, c), label in zip(*blobs(), strict=True)]
    (tmp_path / "data.csv").write_text("\n".join(["a;b;c;label", *rows]))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def test_a_file_gives_what_its_arrays_give(tmp_path):
    names = ["relu", "tanh", "max(x, 0.1 * x)"]
    options = ["--hidden", 8, "-a", "relu,tanh", "-a", names[2], "--json", "--html", "page.html"]
    found = json.loads(run("compare", "data.csv", "--target", "label", *options).stdout)
    expected = nonlin.compare(*blobs(), activations=names, **QUICK)
    assert {e["name"]: e["test"] for e in found["entries"]} == {
        e.name: e.test for e in expected.entries
    }
    assert "Learning curves" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_the_bundled_task_and_a_text(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "160")  # A narrow terminal wraps the column's heading.
    assert "swiglu" in run("compare").stdout
    assert len(json.loads(run("search", "--candidates", 3, "--json").stdout)["formulas"]) == 3
    (tmp_path / "book.txt").write_text("The quick brown fox. " * 100)
    text = run("compare", "book.txt", "-a", "relu,gelu", "--width", 16, "--context", 4)
    assert "bits per character" in text.stdout


def test_the_same_command_resumes_and_then_cleans_up(tmp_path, monkeypatch):
    add, added = Store.add, []

    def add_and_interrupt_once(store, runs, results):
        add(store, runs, results)
        added.append(runs[0].candidate.name)
        if len(added) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(Store, "add", add_and_interrupt_once)
    first, second = (run("compare", "-a", "relu,tanh") for _ in range(2))
    assert (first.exit_code, second.exit_code) == (130, 0)
    assert added == ["relu", "tanh"]
    assert not list((tmp_path / "cache" / "nonlin").iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compare", "data.csv"], "'a', 'b', 'c', 'label'"),
        (["search", "data.csv", "--target", "lable"], "'a', 'b', 'c', 'label'"),
        (["compare", "absent.csv"], "No such file"),
        (["compare", "--hidden", "wide"], "--hidden takes numbers"),
        (["search", "--sampler", "best"], "tpe, random"),
        (["search", "--storage", "study.db"], "sqlite:///"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message):
    result = run(*arguments)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr


@pytest.mark.parametrize("command", ["compare", "search"])
@pytest.mark.parametrize(
    "options",
    [
        ["--html", "./data.csv"],
        ["--html", "link.html"],
        ["--html", "model.py"],
        ["--html", "new.db", "--store", "new.db"],
        ["--store", "data.csv"],
    ],
)
def test_no_output_overwrites_an_input(command, options, tmp_path):
    (tmp_path / "link.html").hardlink_to(tmp_path / "data.csv")
    (tmp_path / "model.py").write_text("import torch")
    before = {file: file.read_bytes() for file in tmp_path.glob("*.*")}
    assert run(command, "data.csv", "--target", "label", *options).exit_code == 1
    assert {file: file.read_bytes() for file in tmp_path.glob("*.*")} == before


def test_nor_does_a_shared_database_or_a_saved_report():
    assert "overwrite" in run("search", "--storage", "sqlite:///s.db", "--html", "s.db").stderr
    report = nonlin.compare("data.csv", target="label", store="runs.db", **QUICK)
    for name in ("data.csv", "runs.db"):
        with pytest.raises(ValueError, match="would overwrite the input"):
            report.save(name)


@pytest.mark.parametrize("option", ["group", "time"])
def test_the_verdict_names_the_file_and_a_column_may_set_the_split(option):
    text = run("compare", "data.csv", "--target", "label", f"--{option}", "c").stdout
    assert text.splitlines()[0].endswith("(data.csv)")
    assert f"split by {option}" in text
