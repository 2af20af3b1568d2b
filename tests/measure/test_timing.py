"""The clock here is simulated, so nothing depends on the machine's speed."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nonlin.measure import timing
from nonlin.measure.timing import format_seconds, interleaved


class Clock:
    def __init__(self):
        self.now = 0.0
        self.log = []

    def task(self, name, durations):
        durations = iter(durations)

        def call():
            self.now += next(durations)
            self.log.append(name)

        return call

    def steady(self, name, duration):
        return self.task(name, itertools.repeat(duration))


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(timing, "perf_counter", lambda: clock.now)
    return clock


def test_times_are_per_call_for_quick_and_slow_calls(clock):
    durations = {"quick": 2e-6, "middling": 3e-3, "slow": 0.5}
    calls = {name: clock.steady(name, duration) for name, duration in durations.items()}
    assert interleaved(calls) == pytest.approx(durations)


def test_a_slow_first_call_and_an_outlier_do_not_count(clock):
    call = clock.task("a", itertools.chain([30, 0.1, 0.1, 9], itertools.repeat(0.1)))
    assert interleaved({"a": call}, seconds=0) == pytest.approx({"a": 0.1})


def test_calls_take_turns_and_each_follows_every_other(clock):
    interleaved({name: clock.steady(name, 0.01) for name in "abc"}, seconds=1)
    timed = clock.log[6:]
    assert all(sorted(timed[at : at + 3]) == list("abc") for at in range(0, len(timed), 3))
    assert set(itertools.pairwise(timed)) >= set(itertools.permutations("abc", 2))


def test_a_quick_call_does_not_pay_for_the_one_before_it(clock):
    def sensitive():
        clock.now += 1e-3 if clock.log[-1:] == ["sensitive"] else 3e-3
        clock.log.append("sensitive")

    times = interleaved({"sensitive": sensitive, "other": clock.steady("other", 0.01)})
    assert times["sensitive"] == pytest.approx(1e-3)


def test_the_budget_is_shared_by_all_calls(clock):
    interleaved({name: clock.steady(name, 0.01) for name in "ab"}, seconds=2)
    assert clock.now == pytest.approx(2, abs=0.1)


def test_slow_calls_get_their_rounds_beyond_the_budget(clock):
    interleaved({"a": clock.steady("a", 10)}, seconds=1, min_rounds=3)
    assert len(clock.log) == 2 + 3


@pytest.mark.parametrize("seconds", [-1, float("nan"), float("inf")])
def test_a_senseless_budget_is_refused(seconds):
    with pytest.raises(ValueError, match="seconds"):
        interleaved({"a": list}, seconds=seconds)


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0, "0.00 µs"), (1.234e-5, "12.3 µs"), (9.999e-4, "1.00 ms"), (0.15, "150 ms"), (2, "2.00 s")],
)
def test_format_seconds(seconds, text):
    assert format_seconds(seconds) == text


@given(st.floats(1e-6, 1e4))
def test_formatted_seconds_keep_three_figures(seconds):
    number, unit = format_seconds(seconds).split()
    assert float(number) * {"s": 1, "ms": 1e-3, "µs": 1e-6}[unit] == pytest.approx(seconds, 5e-3)


def test_a_rest_comes_before_each_turn_and_the_call_that_wakes_up_is_not_timed(clock, monkeypatch):
    monkeypatch.setattr(timing, "sleep", clock.log.append)
    call = clock.task("a", itertools.chain([1, 1], itertools.cycle([9, 1])))
    assert interleaved({"a": call}, seconds=0, min_rounds=2, rest=0.5) == {"a": 1}
    assert clock.log[2:] == [0.5, "a", "a"] * 2
