"""tools/benchmark_page.py, on made-up results."""

import runpy
from pathlib import Path
from xml.etree import ElementTree

import pytest

from nonlin.bench import SUITES, BenchReport
from nonlin.bench.result import SuiteResult
from nonlin.bench.suite import Cell, Suite

main = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "benchmark_page.py"))["main"]

HEADLINE = [
    Cell({"function": name, "size": size}, {"nonlin": ours, "eager": 4e-3, "compile": 2e-3})
    for name, size, ours in [("tanh", 1024, 1e-3), ("tanh", 2048, 4e-3), ("gelu", 2048, 2e-3)]
]


def save(file, suite, cells, processor="one"):
    BenchReport({"processor": processor}, [SuiteResult.judge(suite, cells)]).save(file)
    return str(file)


def test_the_page_has_every_cell_and_verdict_even_of_a_suite_it_does_not_know(tmp_path):
    later = Suite("later", "a <new> suite", lambda options: [], baseline="dense")
    cells = [
        Cell({"measure": "peak memory", "kind": "a|b"}, {"dense": 2048, "sparse": 1024}),
        Cell({"measure": "inference"}, {"dense": 1.0, "other": 3.0}),
    ]
    files = [
        save(tmp_path / "a.json", later, cells, processor="two"),
        save(tmp_path / "b.json", SUITES["headline"], HEADLINE),
    ]
    main([*files, "--docs", str(tmp_path)])
    page = (tmp_path / "benchmarks.md").read_text(encoding="utf-8")
    for text in (
        "| tanh | 1.00 ms: 4.00 / 2.00 | 4.00 ms: 1.00 / 0.50 ▼ |",
        "| gelu |  | 2.00 ms: 2.00 / 1.00 |",
        "| at least 2.00x | 1.00x | missed |",
        "| processor | two; one |",
        r"| a\|b | 2.0 KiB: 0.50 |  |",
        "1.00 s: - / 3.00",
        r"a \<new\> suite",
    ):
        assert text in page
    assert page.index("<summary>headline") < page.index("<summary>later")
    assert {"tanh", "gelu"} <= set(
        ElementTree.parse(tmp_path / "benchmarks.svg").getroot().itertext()
    )


def test_whole_steps_get_a_plot_of_their_peaks(tmp_path):
    labels = {"model": "distilgpt2", "measure": "peak memory"}
    cells = [Cell(labels, {"nonlin": 2**29, "eager": 2**31})]
    main([save(tmp_path / "steps.json", SUITES["steps"], cells), "--docs", str(tmp_path)])
    words = {
        each.strip() for each in ElementTree.parse(tmp_path / "steps.svg").getroot().itertext()
    }
    assert {"distilgpt2", "512", "2,048"} <= words


def test_an_unfinished_or_repeated_result_is_refused_and_nothing_is_written(tmp_path):
    good = save(tmp_path / "good.json", SUITES["headline"], HEADLINE)
    (empty := tmp_path / "empty.json").touch()
    for other, cause in ((str(empty), "is not output of"), (good, "as an earlier file does")):
        with pytest.raises(SystemExit, match=cause):
            main([good, other, "--docs", str(tmp_path)])
    assert not list(tmp_path.glob("benchmarks.*"))
