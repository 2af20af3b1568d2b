"""The space, its screening, and what a search may claim."""

import functools

import numpy as np
import optuna
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_digits

import nonlin
from nonlin.studies.candidate import as_candidates
from nonlin.studies.screening import Screen
from nonlin.studies.space import chosen, single_units
from nonlin.studies.store import Store
from nonlin.studies.table_task import TableTask
from support.studies import QUICK, blobs, scores

pytestmark = pytest.mark.cpu_only

X = np.linspace(-3, 3, 13)


def formula(*choices):
    picks = iter(choices)
    return chosen(lambda name, options: next(picks), len(choices) // 3)


def test_the_space_holds_the_papers_best_functions():
    texts = list(single_units())
    assert texts[0] == "x"
    assert {"max(x, sigmoid(x))", "cos(x) - x", "min(x, sin(x))"} <= set(texts)
    assert "beta = 1; sigmoid(beta * x) * x" in texts


def test_deeper_units_nest_with_their_own_parameters():
    deep = nonlin.get(formula("shift", "negative", "radial", "square", "cos", "mix"))
    inner = np.exp(-3 * (X + 2 + X) ** 2)
    values = dict(zip(deep.defaults, (3, 2, 0.25), strict=True))
    np.testing.assert_allclose(deep(X, **values), 0.25 * inner**2 + 0.75 * np.cos(X))


@settings(max_examples=40)
@given(st.randoms(use_true_random=False), st.integers(1, 6))
def test_any_formula_is_dropped_or_trainable(random, units):
    text = chosen(lambda name, options: random.choice(options), units)
    screen = Screen([])
    if found := screen.admit(text):
        assert np.isfinite(found.gain) and np.ptp(nonlin.get(text)(X + 0.01)) > 0
    assert screen.admit(text) is None


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("max(x, 0)", "duplicate"),
        ("min(x, 0)", "duplicate"),
        ("x + abs(x)", "duplicate"),
        ("sigmoid(x) * x", "duplicate"),
        ("sin(x)**2 + cos(x)**2", "constant"),
        ("beta = 1; x - beta * x", "constant"),
        ("relu(x) + min(x, 0)", "linear"),
        ("sqrt(x)", "non-finite"),
        ("1 / (x - 0.3)", "non-finite"),
        ("beta = 1; sigmoid(beta * x) * x", None),
    ],
)
def test_screening_gives_the_reason(text, reason):
    screen = Screen(as_candidates(["relu", "silu"]))
    assert (screen.admit(text) is None) == bool(reason)
    assert list(+screen.dropped) == [reason] * bool(reason)


def test_a_search_of_one_unit_goes_through_the_whole_space(monkeypatch):
    monkeypatch.setattr(
        "nonlin.studies.space.UNARY", {"x": "{0}", "c": "cos({0})", "e": "erf({0})"}
    )

    def train(activation, seed, lr):
        return -np.abs(activation(torch.tensor(X)).detach().numpy() - np.cos(X) - X).sum()

    report = nonlin.search(train, seeds=2, lrs=[1], higher_is_better=True)
    assert report.winner == "cos(x) + x"
    assert len(report.candidates) + sum(report.dropped.values()) == len(list(single_units()))
    assert "the score that guided the search" in str(report)


def test_it_finds_a_periodic_activation_where_one_is_needed(trained):
    x = np.random.default_rng(0).laplace(size=(1000, 4))
    options = {"hidden": 8, "steps": 400, "lrs": [0.03, 0.1, 0.3], "seeds": 5}
    report = nonlin.search(x, np.sin(1.5 * x).sum(1), candidates=20, finalists=3, **options)
    assert report.winner in ("sin(x)", "cos(x)")
    assert report.entries[0].test > 0.99
    assert report.module()(torch.zeros(3)).shape == (3,)
    assert report.to_html().count("<svg") == 3

    searched, judged = (
        [run for run in trained if run.tested == tested] for tested in (False, True)
    )
    assert not {run.seed for run in searched} & {run.seed for run in judged}
    stages = [{run.candidate.name for run in trained if run.share == s} for s in (0.2, 0.5, 1)]
    assert list(map(len, stages)) == [20, 6, 3 + 3]


def test_it_claims_nothing_on_shuffled_labels():
    x, y = load_digits(return_X_y=True)
    options = {"hidden": 16, "steps": 100, "lrs": [0.01, 0.1], "seeds": 5}
    report = nonlin.search(x, np.random.default_rng(0).permutation(y), candidates=20, **options)
    assert report.winner is None
    assert all(each.low < 0 for each in report.differences.values())
    assert "better than guessing" in str(report)


def test_the_test_rows_are_out_of_reach_until_the_finals(monkeypatch):
    train, blind = TableTask.train, []

    def without_test_rows(task, job):
        with monkeypatch.context() as patch:
            if not job[0].tested:
                patch.delattr(task, "test")
                blind.extend(job)
            return train(task, job)

    monkeypatch.setattr(TableTask, "train", without_test_rows)
    nonlin.search(*blobs(), candidates=3, finalists=1, **QUICK)
    assert len(blind) == 3 + 2 * 2


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_sampled_search_resumes(is_shared, tmp_path, trained, monkeypatch):
    monkeypatch.setattr("nonlin.studies.sampling._GROUP_SIZE", 2)
    storage = optuna.storages.InMemoryStorage() if is_shared else None
    options = QUICK | {"units": 2, "candidates": 4, "finalists": 1, "storage": storage}
    search, add = functools.partial(nonlin.search, *blobs(), **options), Store.add

    def add_and_interrupt(*arguments):
        add(*arguments)
        if len(trained) == 4:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Store, "add", add_and_interrupt)
        search(store=tmp_path / "runs.db")
    report = search(store=tmp_path / "runs.db")
    first_round = [run.candidate.name for run in trained if run.share == 0.2]
    assert first_round == list(report.candidates)
    assert len(first_round) == 4
    assert scores(search()) == scores(report)
    if is_shared:
        with pytest.raises(ValueError, match="Optuna study was made with steps 20, not 9"):
            search(steps=9)
