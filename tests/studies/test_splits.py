"""Nothing about the test rows reaches the training rows."""

import datetime

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nonlin
from nonlin.studies.dataset import make_dataset
from nonlin.studies.dates import as_seconds
from nonlin.studies.splits import split_rows
from support.studies import QUICK

pytestmark = pytest.mark.cpu_only

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(300, 3)), np.arange(300) // 150
ROWS = np.arange(300)


def sides(dataset, keys):
    return [set(np.asarray(keys)[rows].tolist()) for rows in split_rows(dataset)]


@settings(max_examples=25)
@given(st.integers(0, 2**32), st.integers(80, 300), st.integers(1, 200))
def test_identical_rows_stay_on_one_side(seed, distinct, copies_of_one):
    drawn = np.random.default_rng(seed).integers(distinct, size=400)
    picks = np.concatenate([drawn, [0] * copies_of_one])
    parts = sides(make_dataset(X[picks], picks % 2), picks)
    assert sum(map(len, parts)) == len(set(picks))
    assert len(parts[2]) >= len(set(picks)) // 10


def test_few_distinct_rows_are_refused_unless_the_inputs_have_few_values():
    with pytest.raises(ValueError, match="Too few rows: 30 are distinct"):
        make_dataset(X[ROWS % 30], ROWS % 2)
    bits = RANDOM.integers(2, size=(300, 2))
    xor = make_dataset(bits, bits.sum(1) % 2)
    assert sides(xor, bits @ [1, 2]) == [{0, 1, 2, 3}] * 3
    assert "only 4 distinct values" in xor.notes[0]


@pytest.mark.parametrize(
    "numbers",
    [
        ROWS + 1000,
        -10 * ROWS,
        np.random.default_rng(1).integers(1, 900, 300).cumsum(),
        np.random.default_rng(1).permutation(400)[:300],
        np.r_[0:200, 0:100],
        np.where(ROWS == 7, np.nan, ROWS),
        [f"{row:05}" for row in ROWS],
    ],
    ids=["offset", "step", "gaps", "shuffled", "joined", "missing", "text"],
)
def test_a_column_that_numbers_the_rows_is_left_out(numbers):
    columns = {"customer": numbers, "noise": X[:, 0]}
    assert list(make_dataset(columns, Y).features) == ["noise"]
    assert len(make_dataset(columns, Y, numeric="customer").features) == 2


def test_so_is_one_that_was_copied_with_its_rows():
    columns = {"customer": ROWS % 100, "a": X[ROWS % 100, 0], "b": X[ROWS % 100, 1]}
    assert list(make_dataset(columns, ROWS % 2).features) == ["a", "b"]


@pytest.mark.parametrize(
    "values",
    [np.linspace(0, 1, 300), np.sort(X[:, 0]), ROWS % 73 + 18, (X[:, 0] * 1e6).round(), ROWS // 5],
)
def test_a_measurement_is_kept(values):
    assert list(make_dataset({"a": values}, Y).features) == ["a"]


@settings(max_examples=25)
@given(st.integers(0, 2**32), st.integers(12, 150))
def test_a_group_stays_on_one_side(seed, count):
    patients = np.random.default_rng(seed).integers(count, size=300)
    dataset = make_dataset({"a": X[:, 0], "patient": patients}, Y, group="patient")
    assert list(dataset.features) == ["a"]
    assert sum(map(len, sides(dataset, patients))) == len(set(patients))
    assert [*map(len, split_rows(dataset))] == pytest.approx([180, 60, 60], abs=30)


def test_groups_end_a_score_that_rests_on_recognising_them():
    patients = ROWS // 5
    x = np.random.default_rng(0).normal(size=(60, 20))[patients] + 0.01 * X[:, :1]
    options = QUICK | {"activations": ["relu", "tanh"], "steps": 200, "hidden": 32}
    assert nonlin.compare(x, patients % 2, **options).entries[0].test > 0.95
    report = nonlin.compare(x, patients % 2, group=patients, **options)
    assert report.entries[0].low < 0.5 < report.entries[0].high
    assert "split by group" in report.description


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y %I:%M %p", "%d/%m/%Y"])
def test_a_split_by_time_tests_on_the_latest_rows(form):
    days = np.random.default_rng(0).permutation(300) // 3
    dates = [datetime.datetime(2007, 12, 1, 13) + datetime.timedelta(int(day)) for day in days]
    columns = {"a": X[:, 0], "day": [date.strftime(form) for date in dates]}
    expected = [set(range(60)), set(range(60, 80)), set(range(80, 100))]
    assert sides(make_dataset(columns, Y, time="day"), days) == expected


@given(st.datetimes(datetime.datetime(1000, 1, 1), timezones=st.just(datetime.UTC)))
def test_dates_are_read_as_the_standard_library_writes_them(moment):
    for form in ("%d.%m.%Y %H:%M:%S", "%Y/%m/%d %I:%M:%S %p", "%Y-%m-%dT%H:%M:%S%z"):
        assert as_seconds("", [moment.strftime(form)]) == moment.replace(microsecond=0).timestamp()


def test_a_date_with_points_is_text():
    dataset = make_dataset({"day": ["13.02.2008", "1.3.08"] * 150, "a": X[:, 0]}, Y)
    assert set(dataset.features["day"]) == {"13.02.2008", "1.3.08"}


@pytest.mark.parametrize("option", ["group", "time"])
def test_a_row_copied_to_another_group_or_time_is_left_out(option):
    dataset = make_dataset(X[ROWS % 200], ROWS % 2, **{option: ROWS // 10})
    assert sorted(dataset.features["0"]) == sorted(X[:200, 0])
    assert "100 rows identical" in dataset.notes[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group": ROWS % 4}, "4 groups are too few"),
        ({"group": ROWS[1:]}, "one value for each"),
        ({"group": ["a", None] * 150}, "row 2 has no 'group'"),
        ({"group": ROWS, "time": ROWS}, "not both"),
        ({"time": ["01/02/2024", "03/01/2024"] * 150}, "day or the month"),
        ({"time": ["soon"] * 300}, "'soon', which is neither a number"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        nonlin.compare(X, Y, **options)
