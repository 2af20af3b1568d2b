"""The interface of a task, and its runs and results."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nonlin.formula import FormulaError
from nonlin.studies.candidate import Candidate

# The test data are scored in this many blocks, whose variance estimates the sampling error.
BLOCKS = 20
CURVE_POINTS = 8
# A run has diverged if its loss on the training data is this many times that of guessing.
DIVERGED = 10


@dataclass(frozen=True)
class Run:
    candidate: Candidate
    seed: int
    lr: float
    # A search's trials take a share of the steps, and never touch the test data.
    share: float = 1.0
    tested: bool = True

    def steps(self, full: int) -> int:
        return math.ceil(full * self.share)

    def checkpoints(self, full: int) -> set[int]:
        """The steps after which the learning curve gets a point."""
        parts = range(1, CURVE_POINTS + 1) if self.tested else ()
        return {math.ceil(self.steps(full) * part / CURVE_POINTS) for part in parts}


@dataclass(frozen=True)
class Result:
    """Scores in the task's own metric. A run that diverged has no validation score."""

    validation: float | None
    # One for each block. Their mean is the score on all the test data.
    test: list[float] = field(default_factory=list)
    train: float | None = None
    # Pairs of a step and the loss on validation data.
    curve: list[tuple[int, float]] = field(default_factory=list)
    # For one step or, with the user's own function, for the whole run.
    seconds: float | None = None

    @property
    def diverged(self) -> bool:
        return self.validation is None or not all(map(math.isfinite, [self.validation, *self.test]))


class Task(ABC):
    # The name in the report.
    name: str
    file: Path | None = None
    description: str
    metric: str
    higher_is_better = True
    score_range = (-math.inf, math.inf)
    notes: Sequence[str] = ()
    # The settings that a store must match. JSON types only.
    settings: dict[str, Any]
    # The test blocks' scores of a model that ignores its input, if there is one.
    guess: list[float] | None = None
    lrs: Sequence[float] = (1e-3, 3e-3, 1e-2, 3e-2, 1e-1)
    seeds = 10
    # Whether `Result.seconds` is for one step.
    has_steps = True

    @property
    def sign(self) -> int:
        """The factor that makes a higher score better."""
        return 1 if self.higher_is_better else -1

    @abstractmethod
    def train(self, runs: Sequence[Run]) -> list[Result]:
        """The results of one job."""

    def jobs(self, runs: Sequence[Run], workers: int) -> list[list[Run]]:
        """The runs, in groups that train together."""
        return [[run] for run in runs]

    def parameters(self, candidate: Candidate) -> int | None:
        return None

    def check(self, candidate: Candidate) -> None:
        """Raise if the candidate cannot be built or initialised."""
        if candidate.trace_error is not None:
            raise FormulaError(candidate.trace_error)
        _ = candidate.gain


def block_scores(scores: Tensor, groups: Tensor | None = None) -> Tensor:
    """Means of consecutive blocks of the last dimension, weighted to average to the overall mean.

    With `groups`, each block holds whole groups, since scores within a group may be correlated.
    """
    scores, rows = scores.double(), scores.shape[-1]
    if groups is None:
        blocks, mean = scores.tensor_split(min(BLOCKS, rows), dim=-1), scores.new_zeros(())
    else:
        sizes = groups.unique_consecutive(return_counts=True)[1]
        lengths = [int(each.sum()) for each in sizes.tensor_split(min(BLOCKS, len(sizes)))]
        # Centred, or unequal block lengths would look like variance.
        mean = scores.mean(-1, keepdim=True)
        blocks = (scores - mean).split(lengths, dim=-1)
    return mean + torch.stack([block.sum(-1) for block in blocks], -1) * (len(blocks) / rows)
