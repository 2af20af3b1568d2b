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
# Candidates whose kernels are alive at once, for each worker.
_ROUND = 32
# The share of the candidates that reaches the semifinals.
_PROMOTED = 0.1

# By formula: the validation score, turned so that higher is better, or None if it diverged.
type Scores = dict[str, float | None]


class Stage(NamedTuple):
    share_of_steps: float
    seeds: tuple[int, ...]


# The finals' seeds count up from 0, and stay under 1000.
_HEATS, _SEMIFINALS = Stage(0.2, (1000,)), Stage(0.5, (1001, 1002))


class Plan(NamedTuple):
    units: int
    candidates: int | None
    finalists: int
    # None goes through the single units in order.
    sampler: Any
    storage: Any


class Shortlist(NamedTuple):
    finalists: list[Candidate]
    dropped: dict[str, int]
    heats: Scores
    semifinals: Scores


def shortlist(runner: Runner, plan: Plan, lrs: Sequence[float]) -> Shortlist:
    screen = Screen(as_candidates(BASELINES))
    # Two rates from the inside of the grid are enough to see who has no hope.
    lrs = sorted({lrs[len(lrs) // 3], lrs[len(lrs) * 2 // 3]})
    heats = (_exhaustive if plan.sampler is None else _sampled)(runner, screen, lrs, plan)
    promoted = _best(heats, max(2 * plan.finalists, math.ceil(_PROMOTED * len(heats))))
    with runner.progress("Semifinals", len(promoted)) as advance:
        semifinals = _in_rounds(runner, map(candidate_for, promoted), lrs, _SEMIFINALS, advance)
    if not (finalists := _best(semifinals, plan.finalists)):
        raise ValueError("Every candidate diverged. Try lower learning rates, or more candidates.")
    return Shortlist([*map(candidate_for, finalists)], dict(screen.dropped), heats, semifinals)


def _exhaustive(runner: Runner, screen: Screen, lrs: list[float], plan: Plan) -> Scores:
    texts = list(single_units())
    with runner.progress("Heats", plan.candidates or len(texts)) as advance:

        def admit(text: str) -> Candidate | None:
            found = screen.admit(text)
            advance(found is None and plan.candidates is None)
            return found

        admitted = itertools.islice(filter(None, map(admit, texts)), plan.candidates)
        return _in_rounds(runner, admitted, lrs, _HEATS, advance)


def _sampled(runner: Runner, screen: Screen, lrs: list[float], plan: Plan) -> Scores:
    from nonlin.studies.sampling import Sampling, quietly

    wanted = plan.candidates or SAMPLED_CANDIDATES
    settings = {"units": plan.units, "lrs": lrs, "higher_is_better": runner.task.higher_is_better}
    with quietly(), runner.progress("Heats", wanted) as advance:
        sampling = Sampling(screen, runner.store, settings, plan.sampler, plan.storage)
        return sampling.explore(wanted, lambda some: _in_rounds(runner, some, lrs, _HEATS, advance))


def _in_rounds(
    runner: Runner, entered: Iterable[Candidate], lrs: list[float], stage: Stage, advance: Any
) -> Scores:
    """Each one's score at its better rate."""
    share, seeds = stage
    sign = 1 if runner.task.higher_is_better else -1
    scores: Scores = {}
    for group in itertools.batched(entered, _ROUND * runner.workers):
        runs = [Run(each, seed, lr, share, False) for each in group for lr in lrs for seed in seeds]
        results = iter(runner.results(runs))
        for each in group:
            rows: list[Any] = [[next(results).validation for _ in seeds] for _ in lrs]
            means = [sign * statistics.fmean(row) for row in rows if None not in row]
            scores[each.name] = max(means, default=None)
        advance(len(group))
    return scores


def _best(scores: Scores, most: int) -> list[str]:
    """Of equal scores the earlier one, which is the simpler."""
    sound = {text: score for text, score in scores.items() if score is not None}
    return sorted(sound, key=lambda text: -sound[text])[:most]
