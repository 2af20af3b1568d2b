"""Confidence intervals that allow for the luck of seeds, of test data and of learning rates."""

import math
from typing import NamedTuple

import numpy as np

from nonlin.studies.rate_sweep import RateSweep

ALPHA = 0.05


class Interval(NamedTuple):
    mean: float
    low: float
    high: float

    @property
    def is_detectable(self) -> bool:
        return self.low > 0 or self.high < 0

    def within(self, low: float, high: float) -> "Interval":
        return Interval(*np.clip(self, low, high).tolist())

    def turned(self, sign: int) -> "Interval":
        return Interval(sign * self.mean, *sorted([sign * self.low, sign * self.high]))


def interval(values: np.ndarray, alpha: float) -> Interval:
    """For the mean of a table of seeds by test blocks, both taken as random samples.

    Seeds alone would miss that all of them share one test set. Each gives a Student's interval,
    and their squares add (Banerjee, 1961): Welch's rule is too bold with two or three seeds.
    Their interaction is counted twice, on the safe side.
    """
    from scipy.special import stdtrit

    samples = [means for means in (values.mean(1), values.mean(0)) if len(means) > 1]
    halves = [stdtrit(len(s) - 1, alpha / 2) * s.std(ddof=1) / math.sqrt(len(s)) for s in samples]
    mean, half = float(values.mean()), math.hypot(*halves)
    return Interval(mean, mean - half, mean + half)


def difference(first: RateSweep, second: RateSweep, alpha: float) -> Interval:
    """First minus second, paired by seed and block.

    A lead has to hold against every rate that the other might as well have been tuned to.
    """
    if first.failed or second.failed:
        return Interval(*[first.score - second.score] * 3)
    ours, theirs = first.test[first.best], second.test[second.best]
    return Interval(
        first.score - second.score,
        min(interval(ours - second.test[rate], alpha).low for rate in second.close),
        max(interval(first.test[rate] - theirs, alpha).high for rate in first.close),
    )
