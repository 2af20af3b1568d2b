"""Confidence intervals that cover the randomness of seeds, test data and rate tuning."""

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

    def clipped(self, low: float, high: float) -> "Interval":
        return Interval(*np.clip(self, low, high).tolist())

    def signed(self, sign: int) -> "Interval":
        return Interval(sign * self.mean, *sorted([sign * self.low, sign * self.high]))


def interval(values: np.ndarray, alpha: float) -> Interval:
    """The interval for the mean of a (seeds, test blocks) array. Both axes are random samples.

    Seeds alone would miss that all of them share one test set. Each axis gives a t interval,
    and these add in quadrature (Banerjee, 1961), since Welch's is too narrow with two or three
    seeds. The interaction is counted twice, which is conservative.
    """
    from scipy.special import stdtrit

    samples = [means for means in (values.mean(1), values.mean(0)) if len(means) > 1]
    halves = [stdtrit(len(s) - 1, alpha / 2) * s.std(ddof=1) / math.sqrt(len(s)) for s in samples]
    mean, half = float(values.mean()), math.hypot(*halves)
    return Interval(mean, mean - half, mean + half)


def difference(first: RateSweep, second: RateSweep, alpha: float) -> Interval:
    """First minus second, paired by seed and block.

    An advantage must hold against every rate that tuning could have picked for the other.
    """
    if first.failed or second.failed:
        return Interval(*[first.score - second.score] * 3)
    ours, theirs = first.test[first.best], second.test[second.best]
    return Interval(
        first.score - second.score,
        min(interval(ours - second.test[rate], alpha).low for rate in second.close),
        max(interval(first.test[rate] - theirs, alpha).high for rate in first.close),
    )
