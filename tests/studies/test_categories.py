"""Letter case, and marks that may or may not mean a missing value."""

import numpy as np
import pytest

from nonlin.studies.dataset import make_dataset

pytestmark = pytest.mark.cpu_only

NOISE = np.random.default_rng(0).normal(size=120)


def categories(values, y, **options):
    found = make_dataset({"a": values * (120 // len(values)), "noise": NOISE}, y, **options)
    return set(found.features["a"])


@pytest.mark.parametrize(
    "values", [["AA", "Aa", "aa"], ["oak", "polish", "Polish"], ["EU", "", "NA"], ["+", "?", "-"]]
)
@pytest.mark.parametrize("y", [[0, 0, 1] * 40, np.tile([0, 0, 3], 40) + NOISE])
def test_spellings_that_predict_differently_stay_apart(values, y):
    assert len(categories(values, y)) == 3


def test_words_are_merged_and_unclear_codes_are_asked_about():
    y = [0, 1] * 60
    assert categories(["Red", "RED", "blue"], y) == {"red", "blue"}
    with pytest.raises(ValueError, match=r"'mW' and 'MW'.*letter case"):
        categories(["mW", "MW", "kW"], y)
    assert len(categories(["mW", "MW", "kW"], y, categorical="a")) == 3


@pytest.mark.parametrize(
    "labels",
    [["+", "-"], ["+", "0", "-"], ["NA", "EU"], ["NA", "Europe", "Asia"], ["AA", "Aa", "aa"]],
)
def test_signs_and_codes_are_classes(labels):
    found = make_dataset(NOISE, labels * (120 // len(labels)))
    assert (found.classes, len(found.target)) == (len(labels), 120)


def test_a_few_marks_beside_words_are_missing():
    found = make_dataset(NOISE, ["yes", "no"] * 55 + ["NA"] * 10)
    assert (found.classes, len(found.target)) == (2, 110)


def test_the_targets_spellings_are_never_merged():
    columns = {"noise": NOISE, "y": ["Yes", "yes", "no"] * 40}
    with pytest.raises(ValueError, match="letter case"):
        make_dataset(columns, target="y")
    assert make_dataset(columns, target="y", categorical="y").classes == 3
