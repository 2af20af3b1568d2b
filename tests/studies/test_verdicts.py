"""A winner is named when there is one, and rarely when there is none."""

import functools
import math
import re
import zlib

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics
from sklearn.dummy import DummyClassifier
from torch import nn

import nonlin
from nonlin.studies.intervals import difference, interval
from nonlin.studies.rate_sweep import sweeps
from nonlin.studies.task import Result
from support.studies import QUICK, blobs

pytestmark = pytest.mark.cpu_only

compare = functools.partial(nonlin.compare, higher_is_better=True)


def noise(*key):
    return np.random.default_rng(zlib.crc32(repr(key).encode())).normal()


def test_the_intervals_are_scipys_paired_ones_with_bonferronis_correction():
    names = ["relu", "gelu", "tanh"]

    def train(activation, seed, lr):
        return noise(activation.name, seed) + 5 * noise(seed)

    report = compare(train, activations=names, lrs=[0.1])
    samples = {name: [train(nonlin.get(name), seed, 0) for seed in range(10)] for name in names}
    assert report.ranking == sorted(names, key=lambda name: -np.mean(samples[name]))
    assert len(report.differences) == 3
    for (first, second), found in report.differences.items():
        expected = stats.ttest_rel(samples[first], samples[second]).confidence_interval(
            1 - 0.05 / 3
        )
        assert (found.low, found.high) == pytest.approx(tuple(expected))


@pytest.mark.parametrize(("seeds", "luck"), [(2, 0.5), (3, 0.5), (10, 3)])
def test_an_interval_covers_the_truth_with_few_seeds_or_lucky_test_data(seeds, luck):
    random = np.random.default_rng(0)
    tables = random.normal(size=(2000, seeds, 1)) + luck * random.normal(size=(2000, 1, 20))
    assert np.mean([interval(table, 0.05).is_detectable for table in tables]) <= 0.05


def test_against_a_baseline_the_winner_need_not_beat_the_rest():
    def train(activation, seed, lr):
        return (activation is not nonlin.relu) + 0.1 * noise(activation.name, seed)

    options = {"activations": ["relu", "gelu", "silu"], "lrs": 1}
    assert compare(train, **options).winner is None
    report = compare(train, baseline="relu", **options)
    assert set(report.differences) == {("gelu", "relu"), ("silu", "relu")}
    assert f"{report.ranking[0]} beats relu" in str(report)
    assert compare(train, baseline=report.winner, **options).winner is None
    with pytest.raises(ValueError, match="baseline must be one of relu, gelu, silu"):
        compare(train, baseline="tanh", **options)


@pytest.mark.parametrize(
    ("by_rate", "test_luck"),
    [([0, 0, 0], 0), ([0, -0.6, -0.6], 0), ([0, -0.1, -3], 3)],
    ids=["flat", "rates that tuning confuses", "a lucky test set"],
)
def test_identical_activations_make_a_winner_in_under_5_per_cent_of_studies(by_rate, test_luck):
    """Two of them, which is the hardest case: with more, the best has more rivals to beat."""
    random = np.random.default_rng(0)

    def runs():
        luck = test_luck * random.normal(size=20)
        tests = np.reshape(by_rate, (-1, 1, 1)) + random.normal(size=(3, 10, 1)) + luck
        return [
            [Result(mean + random.normal(), test) for test in row]
            for mean, row in zip(by_rate, tests.tolist(), strict=True)
        ]

    studies = [sweeps({"a": runs(), "b": runs()}, 1) for _ in range(800)]
    assert np.mean([difference(*ranked, 0.05).low > 0 for ranked in studies]) <= 0.05


def test_copies_with_noise_of_their_own_rarely_win_a_whole_comparison():
    random = np.random.default_rng(0)
    options = {"activations": ["relu"] * 3, "seeds": 4, "lrs": [0.1, 1]}
    reports = [compare(lambda *_: random.normal(), **options) for _ in range(100)]
    assert sum(report.winner is not None for report in reports) <= 5
    assert "no detectable difference" in str(reports[0])


@pytest.mark.parametrize("sign", [1, -1])
def test_each_activation_gets_the_rate_that_its_validation_score_prefers(sign):
    best = {"relu": 0.01, "sigmoid": 1.0}

    def train(activation, seed, lr):
        validation = -abs(math.log(lr / best[activation.name])) + 0.01 * noise(seed, lr)
        test = (activation is nonlin.sigmoid) - 0.1 * lr + 0.01 * noise(activation.name, seed)
        return {"validation": sign * validation, "test": sign * test, "train": sign * (test + 2)}

    lrs = [0.001, 0.01, 0.1, 1]
    report = compare(train, activations=list(best), lrs=lrs, higher_is_better=sign > 0)
    assert {each.name: each.lr for each in report.entries} == best
    assert report.winner == "sigmoid"
    assert report.differences["sigmoid", "relu"].mean == pytest.approx(sign * 0.9, abs=0.02)
    assert [each.gap for each in report.entries] == pytest.approx([2, 2])
    assert report.warnings == ["At the grid's edge, 1: sigmoid. Try higher rates."]


def test_leaders_that_are_level_are_named():
    report = compare(lambda f, *_: f is not nonlin.tanh, activations=["relu", "gelu", "tanh"])
    assert report.winner is None
    assert "cannot tell relu from gelu." in str(report)


def test_diverging_never_pays():
    def train(activation, seed, lr):
        lucky = 1.0 if seed == 0 else math.nan
        return {"relu": 0.5 + seed / 100, "gelu": lucky, "tanh": math.inf}[activation.name]

    report = compare(train, activations=["tanh", "gelu", "relu"], lrs=[0.1], seeds=30)
    assert [(e.name, e.diverged) for e in report.entries] == [
        ("relu", 0),
        ("gelu", 29),
        ("tanh", 30),
    ]
    nothing = compare(lambda *_: math.nan, seeds=2)
    assert nothing.winner is None
    assert "Every run diverged" in nothing.to_html()


def test_a_function_gets_what_it_can_call_and_a_seeded_torch():
    def train(activation, seed, lr):
        x = torch.tensor(-1.0)
        is_gated = getattr(activation, "__name__", "") == "gated"
        return (activation(x, -x) if is_gated else activation(x)) + torch.rand(())

    report = compare(train, activations=["relu", "prelu", "bilinear"], lrs=0.1, seeds=2)
    assert [d.high for d in report.differences.values()] == pytest.approx([0.25, 1, 0.75], abs=1e-4)
    with pytest.raises(ValueError, match="one number as a score, got None"):
        compare(lambda *_: None)


def test_a_real_difference_is_found_and_reported():
    report = nonlin.compare(activations=["identity", "gelu"], seeds=5, lrs=[0.01, 0.03], steps=300)
    assert report.ranking == ["gelu", "identity"]
    assert report.winner == "gelu"
    assert report.entries[0].test > 0.85 > 0.65 > report.entries[1].test
    page = report.to_html()
    assert page.count("<svg") == 2
    assert all(text in page for text in ("gelu wins", "train-test gap", "time a step", "µs"))


def test_overfitting_least_to_noise_is_not_a_win():
    x = np.random.default_rng(1).normal(size=(200, 3))
    y = np.random.default_rng(0).normal(size=200)
    report = nonlin.compare(x, y, activations=["identity", "sin(3 * x)"], seeds=5, lrs=[0.01])
    assert report.differences["identity", "sin(3 * x)"].low > 0
    assert report.winner is None
    assert "better than guessing" in str(report)


@pytest.mark.parametrize("study", [nonlin.compare, nonlin.search])
def test_a_functions_score_has_no_default_direction(study):
    with pytest.raises(ValueError, match="higher_is_better=False for a loss"):
        study(lambda *_: 1)


def test_a_module_reaches_the_function_as_a_fresh_copy():
    given = [nn.SiLU(), nn.PReLU(), nn.Softmax(1), nonlin.nn.Swish(learn="beta", channels=3)]
    given.append(nonlin.relu.module())
    seen = []

    def train(activation, seed, lr):
        seen.append(activation)
        return nn.Sequential(nn.Linear(2, 3), activation)(torch.ones(1, 2)).sum()

    compare(train, activations=given, lrs=1, seeds=2)
    assert [*map(type, seen)] == [type(each) for each in given for _ in range(2)]
    assert len({*seen, *given}) == 15
    with pytest.raises(ValueError, match="Softmax is not a formula"):
        nonlin.compare(*blobs(), activations=["relu", nn.Softmax(1)])


@pytest.mark.parametrize(("metric", "top"), [("accuracy", 1), ("log_loss", math.inf), ("r2", 1)])
def test_intervals_stay_within_the_scores_range(metric, top):
    x = np.random.default_rng(0).normal(size=(110, 2))
    y = x[:, 0] if metric == "r2" else x[:, 0] > 0
    options = QUICK | {"steps": 200, "lrs": 0.1, "metric": metric}
    report = nonlin.compare(x, y, activations=["relu", "tanh"], **options)
    bottom = -math.inf if metric == "r2" else 0
    assert all(bottom <= each.low <= each.test <= each.high <= top for each in report.entries)


@pytest.mark.parametrize("metric", ["accuracy", "balanced_accuracy"])
def test_the_report_opens_with_the_verdict_and_shows_what_guessing_scores(metric):
    x, y = np.random.default_rng(0).normal(size=(200, 2)), np.arange(200) % 10 // 8
    report = nonlin.compare(x, y, activations=["relu", "tanh"], metric=metric, **QUICK)
    guessed = DummyClassifier().fit(x, y).predict(x)
    expected = getattr(metrics, f"{metric}_score")(y, guessed)
    assert report.to_dict()["guess"] == pytest.approx(expected)
    assert re.search(rf"\(guessing\) +{expected:.4f}", str(report))
    assert str(report).startswith("Verdict: no detectable difference")
