"""One activation's runs over a grid of learning rates and seeds, and its best rate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nonlin.studies.task import Result

# A rate is close to the best within this many standard errors of their validation scores.
_CLOSE = 3


@dataclass(frozen=True)
class RateSweep:
    """Arrays are indexed by rate and seed. Scores are signed so that higher is better."""

    name: str
    results: Sequence[Sequence[Result]]
    diverged: np.ndarray
    validation: np.ndarray
    # With a last index for the blocks of the test data.
    test: np.ndarray

    @property
    def best(self) -> int:
        """The index of the best rate on validation data, among those that diverged least often."""
        return int(np.lexsort((-self.validation.mean(1), self.diverged.sum(1)))[0])

    @property
    def close(self) -> list[int]:
        """The rates that other seeds might have picked."""
        means, chosen = self.validation.mean(1), self.validation[self.best]
        margin = _CLOSE * chosen.std(ddof=1) * math.sqrt(2 / len(chosen))
        return np.flatnonzero(means >= means[self.best] - margin).tolist()

    @property
    def failed(self) -> bool:
        return bool(self.diverged.all())

    @property
    def score(self) -> float:
        return -math.inf if self.failed else float(self.test[self.best].mean())


def sweeps(grids: dict[str, list[list[Result]]], sign: int) -> list[RateSweep]:
    """Best first. A diverged run counts as the worst run of all that did not diverge."""
    stable = [run for grid in grids.values() for row in grid for run in row if not run.diverged]
    if len({len(run.test) for run in stable}) > 1:
        raise ValueError("train must return the same kind of result every time.")
    worst = min(stable, key=lambda run: (sign * _test(run)).mean(), default=Result(0.0))
    lowest = min(stable, key=lambda run: sign * (run.validation or 0), default=worst).validation

    def sweep(name: str, grid: list[list[Result]]) -> RateSweep:
        diverged = np.array([[run.diverged for run in row] for row in grid])
        validation = [[lowest if run.diverged else run.validation for run in row] for row in grid]
        test = [[_test(worst if run.diverged else run) for run in row] for row in grid]
        return RateSweep(name, grid, diverged, sign * np.array(validation), sign * np.array(test))

    # Rounding keeps equal scores in the given order, however their blocks happen to sum.
    return sorted(map(sweep, grids, grids.values()), key=lambda s: -float(f"{s.score:.12g}"))


def _test(run: Result) -> np.ndarray:
    """The test scores or, if a function returns only one score, that score."""
    return np.array(run.test or run.validation, dtype=float, ndmin=1)
