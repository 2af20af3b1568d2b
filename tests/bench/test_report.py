"""Means and verdicts, from made-up times whose answers are plain."""

import pytest

from nonlin.bench import SUITES, BenchReport
from nonlin.bench.result import SuiteResult
from nonlin.bench.suite import Cell


def result(suite, *times, standard=True):
    cells = [
        Cell({"function": "silu", "size": 2 ** (10 + index)}, seconds)
        for index, seconds in enumerate(times)
    ]
    return SuiteResult(SUITES[suite], cells, standard)


def lines(*results):
    return [" ".join(line.split()) for line in str(BenchReport({}, results)).splitlines()]


def test_means_are_geometric_by_label_and_overall():
    measured = result("catalogue", {"nonlin": 2, "eager": 1}, {"nonlin": 1, "eager": 8})
    assert measured.to_dict()["geometric_means"] == [
        {"labels": {"size": 1024}, "ratios": pytest.approx({"eager": 0.5})},
        {"labels": {"size": 2048}, "ratios": pytest.approx({"eager": 8})},
        {"labels": {}, "ratios": pytest.approx({"eager": 2})},
    ]


@pytest.mark.parametrize(
    ("suite", "times", "met"),
    [
        ("catalogue", [{"nonlin": 1, "eager": 1.71}], [True]),
        ("catalogue", [{"nonlin": 1, "eager": 1.69}], [False]),
        ("formulas", [{"nonlin": 1, "eager": 1}, {"nonlin": 1, "eager": 10}], [True]),
        ("formulas", [{"nonlin": 1, "eager": 1}, {"nonlin": 1, "eager": 8}], [False]),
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
    assert [verdict.met for verdict in result(suite, *times).verdicts()] == met


def test_tables_show_losses_as_plainly_as_wins():
    text = lines(result("catalogue", {"nonlin": 2e-3, "eager": 1e-3}, {"nonlin": 1, "eager": 2}))
    assert "2^10 2.00 ms 1.00 ms (0.50x)" in text
    assert "Median times; function silu." in text
    assert text[-1] == "catalogue speed-up over eager, geometric mean at least 1.70x 1.00x missed"


def test_a_verdict_on_other_cases_than_the_standard_ones_says_so():
    *_, verdict, note = lines(result("catalogue", {"nonlin": 1, "eager": 2}, standard=False))
    assert verdict.endswith("met*")
    assert note.startswith("* On the chosen cases")
