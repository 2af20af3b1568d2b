"""Narrowing many candidates to a few, on the training and validation data alone."""

import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from nonlin.studies.candidate import Candidate, as_candidates
from nonlin.studies.runner import Runner
from nonlin.studies.screening import Screen, candidate_for
from nonlin.studies.space import single_units
from nonlin.studies.task import Run

BASELINES = ("relu", "gelu", "silu")
SAMPLED_CANDIDATES = 300
# How many candidates each worker has compiled at a time.
_GROUP_SIZE = 32
# The share of the candidates that reaches the semifinals.
_PROMOTED = 0.1

# Each formula's validation score, signed so that higher is better, or None if it diverged.
type Scores = dict[str, float | None]


class Stage(NamedTuple):
    share_of_steps: float
    seeds: tuple[int, ...]


# The finals' seeds count up from 0, and stay under 1000.
_FIRST_ROUND, _SEMIFINALS = Stage(0.2, (1000,)), Stage(0.5, (1001, 1002))


class Plan(NamedTuple):
    units: int
    candidates: int | None
    finalists: int
    # None means every single-unit formula, in order.
    sampler: Any
    storage: Any


class Shortlist(NamedTuple):
    finalists: list[Candidate]
    dropped: dict[str, int]
    first_round: Scores
    semifinals: Scores


def shortlist(runner: Runner, plan: Plan, lrs: Sequence[float]) -> Shortlist:
    screen = Screen(as_candidates(BASELINES))
    # Two rates from the middle of the grid are enough to drop the poor candidates.
    lrs = sorted({lrs[len(lrs) // 3], lrs[len(lrs) * 2 // 3]})
    first_round = (_exhaustive if plan.sampler is None else _sampled)(runner, screen, lrs, plan)
    promoted = _best(first_round, max(2 * plan.finalists, math.ceil(_PROMOTED * len(first_round))))
    with runner.progress("Semifinals", len(promoted)) as advance:
        semifinals = _score(runner, map(candidate_for, promoted), lrs, _SEMIFINALS, advance)
    if not (finalists := _best(semifinals, plan.finalists)):
        raise ValueError("Every candidate diverged. Try lower learning rates, or more candidates.")
    return Shortlist(
        [*map(candidate_for, finalists)], dict(screen.dropped), first_round, semifinals
    )


def _exhaustive(runner: Runner, screen: Screen, lrs: list[float], plan: Plan) -> Scores:
    texts = list(single_units())
    with runner.progress("First round", plan.candidates or len(texts)) as advance:

        def admit(text: str) -> Candidate | None:
            found = screen.admit(text)
            advance(found is None and plan.candidates is None)
            return found

        admitted = itertools.islice(filter(None, map(admit, texts)), plan.candidates)
        return _score(runner, admitted, lrs, _FIRST_ROUND, advance)


def _sampled(runner: Runner, screen: Screen, lrs: list[float], plan: Plan) -> Scores:
    from nonlin.studies.sampling import Sampling, quietly

    total = plan.candidates or SAMPLED_CANDIDATES
    settings = {"units": plan.units, "lrs": lrs, "higher_is_better": runner.task.higher_is_better}
    with quietly(), runner.progress("First round", total) as advance:
        sampling = Sampling(screen, runner.store, settings, plan.sampler, plan.storage)
        return sampling.explore(
            total, lambda group: _score(runner, group, lrs, _FIRST_ROUND, advance)
        )


def _score(
    runner: Runner, candidates: Iterable[Candidate], lrs: list[float], stage: Stage, advance: Any
) -> Scores:
    """Train the candidates, and return each one's score at its best rate."""
    share, seeds = stage
    scores: Scores = {}
    for group in itertools.batched(candidates, _GROUP_SIZE * runner.workers):
        runs = [Run(each, seed, lr, share, False) for each in group for lr in lrs for seed in seeds]
        results = iter(runner.results(runs))
        for each in group:
            rows: list[Any] = [[next(results).validation for _ in seeds] for _ in lrs]
            means = [runner.task.sign * statistics.fmean(row) for row in rows if None not in row]
            scores[each.name] = max(means, default=None)
        advance(len(group))
    return scores


def _best(scores: Scores, limit: int) -> list[str]:
    """The best formulas. A tie goes to the earlier one, which is simpler."""
    stable = {text: score for text, score in scores.items() if score is not None}
    return sorted(stable, key=lambda text: -stable[text])[:limit]
