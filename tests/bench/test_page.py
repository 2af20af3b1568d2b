"""tools/benchmark_page.py, on a copy of the published page."""

import json
import runpy
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

from nonlin.bench import SUITES, BenchReport
from nonlin.bench.result import SuiteResult
from nonlin.bench.suite import Cell

ROOT = Path(__file__).parents[2]
FILES = ("benchmarks.json", "benchmarks.md")
main = runpy.run_path(str(ROOT / "tools" / "benchmark_page.py"))["main"]


@pytest.fixture
def docs(tmp_path):
    for name in FILES:
        shutil.copy(ROOT / "docs" / name, tmp_path)
    return tmp_path


def texts(folder):
    return [(folder / name).read_text(encoding="utf-8") for name in FILES]


def save(file, suite, cells):
    BenchReport({"processor": "another"}, [SuiteResult.judge(SUITES[suite], cells)]).save(file)
    return str(file)


def test_the_page_shows_what_the_data_file_holds(docs):
    main(["--docs", str(docs)])
    assert texts(docs) == texts(ROOT / "docs")
    assert set(json.loads(texts(docs)[0])) == set(SUITES) - {"gpu"}


def test_a_new_run_replaces_its_suite_and_keeps_the_others(docs):
    cells = [
        Cell({"function": name}, {"nonlin": ours, "eager": 4e-3, "compile": 2e-3})
        for name, ours in [("tanh", 1e-3), ("gelu", 4e-3)]
    ]
    old = json.loads(texts(docs)[0])
    main([save(docs / "run.json", "headline", cells), "--docs", str(docs)])
    data, page = json.loads(texts(docs)[0]), texts(docs)[1]
    assert [cell["values"] for cell in data.pop("headline")["cells"]] == [c.values for c in cells]
    assert data == {name: suite for name, suite in old.items() if name != "headline"}
    assert "| 1.00x | 1 of 2 | 0 of 1 |" in page
    assert "| at least 2.00x | 1.00x |" in page
    assert "processor another or " in page


def test_steps_are_shown_as_shares_of_eager(docs):
    cells = [
        Cell({"model": "tiny", "measure": "peak memory"}, {"nonlin": 2**29, "eager": 2**31}),
        Cell({"model": "tiny", "measure": "training step"}, {"nonlin": 2.0, "eager": 4.0}),
    ]
    main([save(docs / "run.json", "steps", cells), "--docs", str(docs)])
    assert "| tiny | 2.00 GiB, 4.00 s | 0.25, 2.00x |" in texts(docs)[1]
    words = {each.strip() for each in ElementTree.parse(docs / "steps.svg").getroot().itertext()}
    assert {"tiny", "0.25", "0.50"} <= words


def test_an_unfinished_run_is_refused_and_nothing_is_written(docs):
    (empty := docs / "empty.json").touch()
    with pytest.raises(SystemExit, match="is not output of"):
        main([str(empty), "--docs", str(docs)])
    assert texts(docs) == texts(ROOT / "docs")
