"""The report of `nonlin.compare`."""

import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from nonlin.display import Figure, Report, Table
from nonlin.measure.timing import format_seconds
from nonlin.studies import plots
from nonlin.studies.candidate import Candidate
from nonlin.studies.intervals import ALPHA, Interval, difference, interval
from nonlin.studies.rate_sweep import RateSweep
from nonlin.studies.runner import Runner
from nonlin.studies.task import Task


@dataclass(frozen=True)
class Entry:
    """One activation at its tuned learning rate, in the task's own metric."""

    name: str
    lr: float
    test: float
    # A 95% interval for the test score.
    low: float
    high: float
    # How much better it scores on the training data.
    gap: float | None
    diverged: int
    parameters: int | None
    seconds: float | None
    test_by_seed: list[float]
    validation_by_lr: list[float]
    diverged_by_lr: list[int]
    curve: list[tuple[int, float]]


class Comparison(Report):
    """`ranking` has the names, best first. `winner` is None unless its lead is significant."""

    title = "Which activation suits this task?"
    tables_before_figures = 3

    def __init__(
        self,
        runner: Runner,
        candidates: Sequence[Candidate],
        ranked: Sequence[RateSweep],
        lrs: Sequence[float],
        baselines: Sequence[str] = (),
    ) -> None:
        """A winner has to beat the `baselines` or, without any, every other activation."""
        task = runner.task
        self.name, self._range = task.name, task.score_range
        self.input_files = [each for each in (task.file, runner.store.path) if each is not None]
        # What a model that ignores its inputs scores on the test data.
        self.guess = None if task.guess is None else statistics.fmean(task.guess)
        self.description, self.metric, self.lrs = task.description, task.metric, list(lrs)
        self.higher_is_better, self._has_steps = task.higher_is_better, task.has_steps
        self._sign = task.sign
        sizes = {each.name: task.parameters(each) for each in candidates}
        self.entries = [self._entry(each, sizes[each.name]) for each in ranked]
        self.ranking = [each.name for each in ranked]
        self.seeds = len(ranked[0].results[0])

        self.baselines = list(baselines)
        self._challengers = [name for name in self.ranking if name not in baselines]
        pairs = list(
            itertools.product(self._challengers, baselines)
            if baselines
            else itertools.combinations(self.ranking, 2)
        )
        self._has_test = any(run.test for each in ranked for row in each.results for run in row)
        # Bonferroni's correction. If the same score also tuned the rate, each rate is another test.
        alpha = ALPHA / len(pairs) / (1 if self._has_test else len(lrs))
        by_name = {each.name: each for each in ranked}
        leads = {pair: difference(by_name[pair[0]], by_name[pair[1]], alpha) for pair in pairs}
        widest = self._range[1] - self._range[0]
        self.differences = {
            pair: lead.signed(self._sign).clipped(-widest, widest) for pair, lead in leads.items()
        }
        learners = [each.name for each in ranked if self._beats_guessing(each, task, len(ranked))]
        self.winner = next((name for name in learners if self._wins(name, leads)), None)
        self.warnings = [*task.notes, *self._warnings(bool(learners))]

    def _wins(self, name: str, leads: dict[tuple[str, str], Interval]) -> bool:
        own = [lead for pair, lead in leads.items() if pair[0] == name]
        return len(own) == (len(self.baselines) or len(self.ranking) - 1) and all(
            lead.low > 0 for lead in own
        )

    def _beats_guessing(self, sweep: RateSweep, task: Task, tried: int) -> bool:
        """Without this test, the activation that overfits least would win on pure noise."""
        if task.guess is None or sweep.failed:
            return not sweep.failed
        lead = sweep.test[sweep.best] - self._sign * np.array(task.guess)
        return interval(lead, ALPHA / tried).low > 0

    def _entry(self, sweep: RateSweep, parameters: int | None) -> Entry:
        best, sign = sweep.best, self._sign
        stable = [run for run in sweep.results[best] if not run.diverged]
        scores = sweep.test[best] * (math.nan if sweep.failed else sign)
        gaps = [sign * (r.train - statistics.fmean(r.test)) for r in stable if r.train is not None]
        steps = zip(*(run.curve for run in stable), strict=False)
        validation = np.where(sweep.diverged.all(1), np.nan, sweep.validation.mean(1))
        return Entry(
            sweep.name,
            self.lrs[best],
            *interval(scores, ALPHA).clipped(*self._range),
            gap=_mean(gaps),
            diverged=int(sweep.diverged[best].sum()),
            parameters=parameters,
            seconds=_mean(run.seconds for run in stable if run.seconds is not None),
            test_by_seed=scores.mean(1).tolist(),
            validation_by_lr=(sign * validation).tolist(),
            diverged_by_lr=sweep.diverged.sum(1).tolist(),
            curve=[(each[0][0], statistics.fmean(loss for _, loss in each)) for each in steps],
        )

    def _warnings(self, has_learned: bool) -> Iterable[str]:
        tuned = [each for each in self.entries if not math.isnan(each.test)]
        if not tuned:
            yield "Every run diverged. Try lower learning rates."
        elif not has_learned:
            yield "No activation did detectably better than guessing without the inputs."
        if len(self.lrs) == 1:
            yield "With one learning rate nothing was tuned, and another may reverse the ranking."
        for edge, lr in (("lower", self.lrs[0]), ("higher", self.lrs[-1])):
            if len(self.lrs) > 1 and (names := [each.name for each in tuned if each.lr == lr]):
                yield f"At the grid's edge, {lr:g}: {' | '.join(names)}. Try {edge} rates."
        if tuned and not self._has_test and len(self.lrs) > 1:
            yield "Tuning and testing share a score, which inflates it. Differences are corrected."

    @property
    def verdict(self) -> str:
        if not self.baselines:
            return "no detectable difference" if self.winner is None else f"{self.winner} wins"
        return f"{self.winner or 'nothing detectably'} beats {' and '.join(self.baselines)}"

    def to_dict(self) -> dict[str, Any]:
        names = "verdict name description metric higher_is_better seeds lrs baselines winner"
        pairs = self.differences.items()
        return {
            **{name: getattr(self, name) for name in names.split()},
            "ranking": self.ranking,
            "guess": self.guess,
            "warnings": self.warnings,
            "entries": [asdict(each) for each in self.entries],
            "differences": [{"first": a, "second": b, **each._asdict()} for (a, b), each in pairs],
        }

    def tables(self) -> list[Table]:
        shown = {pair: each for pair, each in self.differences.items() if self._is_shown(pair)}
        tied = [f"{a} from {b}" for (a, b), each in shown.items() if not each.is_detectable]
        notes = (
            [f"The data cannot tell {', or '.join(tied)}."]
            if 0 < len(tied) < len(shown) and not self.winner
            else []
        )
        verdict = Table(f"Verdict: {self.verdict} ({self.name})", [], [], [*notes, *self.warnings])
        return [verdict, self._scores(), self._differences(shown)]

    def _scores(self) -> Table:
        metric = self.metric.replace("_", " ")
        columns = ["activation", "lr", metric, "95% interval", "seeds' sd", "train-test gap"]
        columns += ["diverged", "parameters", "time a step" if self._has_steps else "time a run"]
        rows: list[list[object]] = [
            [
                each.name,
                f"{each.lr:g}",
                _score(each.test),
                _span(each.low, each.high),
                None if math.isnan(each.test) else statistics.stdev(each.test_by_seed),
                each.gap,
                f"{each.diverged} ({sum(each.diverged_by_lr)})",
                each.parameters,
                None if each.seconds is None else format_seconds(each.seconds),
            ]
            for each in self.entries
        ]
        if self.guess is not None:
            rows.append(["(guessing)", None, _score(self.guess), *[None] * (len(columns) - 3)])
        side = "Higher" if self.higher_is_better else "Lower"
        note = f"{side} is better. Diverged: at the tuned rate (at all {len(self.lrs)} rates)."
        note += " Guessing ignores the inputs." * (self.guess is not None)
        return Table(
            f"Test scores over {self.seeds} seeds", columns, rows, [self.description, note]
        )

    def _differences(self, shown: dict[tuple[str, str], Interval]) -> Table:
        rows = [
            [*pair, each.mean, _span(each.low, each.high), each.is_detectable]
            for pair, each in shown.items()
        ]
        note = (
            "Use these to compare: shared noise cancels here, but not in the scores' intervals. "
            f"Corrected for the number of pairs tested, {len(self.differences)}."
        )
        columns = ["first", "second", "first - second", "95% interval", "detectable"]
        return Table("Paired differences", columns, rows, [note])

    def _is_shown(self, pair: tuple[str, str]) -> bool:
        return len(self.baselines) == 1 or pair[0] == (self.winner or self._challengers[0])

    def figures(self) -> list[Figure]:
        rates = {each.name: (each.validation_by_lr, each.lr) for each in self.entries}
        curves = {each.name: each.curve for each in self.entries if each.curve}
        return [
            plots.by_rate(self.lrs, rates, self.metric.replace("_", " ")),
            *([plots.curves(curves)] if curves else []),
        ]


def _mean(values: Iterable[float]) -> float | None:
    given = list(values)
    return statistics.fmean(given) if given else None


def _score(value: float) -> str:
    return f"{value:#.4g}" if math.isfinite(value) else ""


def _span(low: float, high: float) -> str:
    return f"{low:#.4g} to {high:#.4g}" if math.isfinite(low + high) else ""
