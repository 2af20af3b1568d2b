"""Confidence intervals that allow for the luck of seeds, of test data and of learning rates."""

import math
from typing import NamedTuple

import numpy as np

from nonlin.studies.standing import Standing

ALPHA = 0.05


class Interval(NamedTuple):
    mean: float
    low: float
    high: float

    @property
    def is_detectable(self) -> bool:
        return self.low > 0 or self.high < 0

    def turned(self, sign: int) -> "Interval":
        return Interval(sign * self.mean, *sorted([sign * self.low, sign * self.high]))


def interval(values: np.ndarray, alpha: float) -> Interval:
    """For the mean of a table of seeds by test blocks, both taken as random samples.

    Seeds alone would miss that all of them share one test set. The two variances add, with Welch
    and Satterthwaite's degrees of freedom; their interaction is counted twice, on the safe side.
    With one block this is Student's interval.
    """
    from scipy.special import stdtrit

    samples = [means for means in (values.mean(1), values.mean(0)) if len(means) > 1]
    variances = np.array([means.var(ddof=1) / len(means) for means in samples])
    mean, total = float(values.mean()), variances.sum()
    if total == 0:
        return Interval(mean, mean, mean)
    freedom = 1 / ((variances / total) ** 2 / [len(means) - 1 for means in samples]).sum()
    half = -float(stdtrit(freedom, alpha / 2)) * math.sqrt(total)
    return Interval(mean, mean - half, mean + half)


def difference(first: Standing, second: Standing, alpha: float) -> Interval:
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
