"""Means and verdicts, from made-up times whose answers are plain."""

import json

import pytest

from nonlin.bench import SUITES, BenchReport
from nonlin.bench.result import SuiteResult
from nonlin.bench.suite import Cell
from nonlin.bench.variants import NOT_POINTWISE


def result(suite, *times, standard=True):
    cells = [
        Cell({"function": "serf", "size": 2 ** (10 + index)}, values)
        for index, values in enumerate(times)
    ]
    return SuiteResult.judge(SUITES[suite], cells, standard)


def lines(*results):
    return [" ".join(line.split()) for line in str(BenchReport({}, results)).splitlines()]


def figures(suite, *cells):
    judged = SuiteResult.judge(SUITES[suite], [Cell(*cell) for cell in cells])
    return [(pytest.approx(verdict.measured), verdict.met) for verdict in judged.verdicts]


def test_means_are_geometric_by_label_and_overall():
    measured = result("headline", {"nonlin": 2, "eager": 1}, {"nonlin": 1, "eager": 8})
    assert [(mean.labels, pytest.approx(mean.ratios["eager"])) for mean in measured.means()] == [
        ({"size": 1024}, 0.5),
        ({"size": 2048}, 8),
        ({}, 2),
    ]


def test_the_headline_takes_the_faster_peer_of_each_cell():
    first, second = ({"nonlin": 1, "eager": e, "compile": c} for e, c in [(1.5, 9), (9, 6)])
    assert figures("headline", ({}, first), ({}, second)) == [(3, True)]


def test_the_catalogue_is_judged_by_its_worst_cell_of_the_sizes_that_count():
    def cell(size, peer, **copies):
        return {"size": size}, {"nonlin": 1, "eager": 9, "compile": peer, **copies}

    large = cell(10**7, 3, **{"clone": 2, "warm copy": 0.5})
    medium = cell(10**6, 0.9, **{"clone": 0.1, "warm copy": 0.1})
    assert figures("catalogue", cell(10**5, 0.1), medium, large, cell(10**7, 2)) == [
        (0.9, False),
        (0.5, True),
        (2, False),
    ]
    assert figures("catalogue", cell(10**5, 0.1)) == []


def test_the_cost_of_a_call_is_a_difference_for_each_pass_and_kind():
    def cell(interface, passes, ours):
        return {"interface": interface, "pass": passes}, {"nonlin": ours, "eager": 2e-6}

    cells = [
        cell("function", "fwd", 4e-6),
        cell("module", "fwd", 6e-6),
        cell("module", "fwd+bwd", 11e-6),
        cell(NOT_POINTWISE, "fwd", 1e-6),
    ]
    assert figures("calls", *cells) == [(4e-6, False), (9e-6, True), (-1e-6, True)]


@pytest.mark.parametrize(("deep", "growth"), [(0.4, (1, True)), (1.6, (4, False))])
def test_quadratic_growth_with_depth_is_caught(deep, growth):
    cells = [
        ({"model": "m", "layers": layers}, {"first call": 2 + later, "later call": later})
        for layers, later in [(120, deep), (30, 0.1)]
    ]
    assert figures("startup", *cells) == [(2.1, True), growth]


@pytest.mark.parametrize(
    ("suite", "times", "met"),
    [
        ("equal-pages", [{"nonlin": 1, "eager": 3.21}], [True]),
        ("equal-pages", [{"nonlin": 1, "eager": 3.19}], [False]),
        ("formulas", [{"nonlin": 1, "eager": 1}, {"nonlin": 1, "eager": 10}], [True]),
        ("formulas", [{"nonlin": 1, "eager": 1}, {"nonlin": 1, "eager": 8}], [False]),
        ("learned", [{"nonlin": 1.2, "fixed": 1}], [True]),
        ("learned", [{"nonlin": 1.2, "fixed": 1}, {"nonlin": 1.4, "fixed": 1}], [False]),
        ("values", [{"normal": 1, "subnormal": 1.1}], [True]),
        ("values", [{"normal": 1, "subnormal": 1}] * 9 + [{"normal": 1, "subnormal": 2}], [False]),
        (
            "startup",
            [{"import": 0.2, "first formula": 0.4, "next formula": 0.2}],
            [False, False, True],
        ),
    ],
)
def test_verdicts(suite, times, met):
    assert [verdict.met for verdict in result(suite, *times).verdicts] == met


def test_tables_show_losses_as_plainly_as_wins():
    text = lines(result("headline", {"nonlin": 2e-3, "eager": 1e-3}, {"nonlin": 1, "eager": 2}))
    assert "2^10 2.00 ms 1.00 ms (0.50x)" in text
    assert "nonlin is behind a peer in 1 of 2 cells." in text
    assert "at least 2.00x 1.00x missed" in " ".join(text)


def test_memory_reads_in_bytes_and_stays_out_of_the_means():
    cells = [
        Cell({"measure": "held memory"}, {"nonlin": 1024, "eager": 8192}),
        Cell({"measure": "inference"}, {"nonlin": 1, "eager": 2, "compile": 3}),
    ]
    judged = SuiteResult.judge(SUITES["feed-forward"], cells)
    assert "held memory 1.0 KiB 8.0 KiB (8.00x)" in lines(judged)
    assert judged.means()[-1].ratios["eager"] == pytest.approx(2)


def test_a_result_survives_json():
    measured = result(
        "headline", {"nonlin": 2, "eager": 1}, {"nonlin": 1, "eager": 8}, standard=False
    )
    saved = json.loads(BenchReport({}, [measured]).to_json())["suites"]["headline"]
    assert SuiteResult.from_dict("headline", saved) == measured


def test_a_verdict_on_other_cases_than_the_standard_ones_says_so():
    *table, note = lines(result("headline", {"nonlin": 1, "eager": 2}, standard=False))
    assert any(line.endswith(" met*") for line in table)
    assert note.startswith("* On the chosen cases")
