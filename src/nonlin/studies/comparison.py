"""`nonlin.compare`."""

import os
from collections.abc import Sequence
from typing import Any

from nonlin.studies.candidate import Candidate, as_candidates
from nonlin.studies.checks import count, one_of, rate_grid, require
from nonlin.studies.rate_sweep import RateSweep, sweeps
from nonlin.studies.report import Comparison
from nonlin.studies.runner import Runner
from nonlin.studies.task import Run, Task
from nonlin.studies.tasks import make_task

DEFAULT_ACTIVATIONS = ("relu", "gelu", "silu", "tanh", "swiglu")


def compare(
    data: Any = None,
    y: Any = None,
    *,
    activations: Any = DEFAULT_ACTIVATIONS,
    baseline: str | None = None,
    seeds: int | None = None,
    lrs: Sequence[float] | None = None,
    store: str | os.PathLike[str] | None = None,
    jobs: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Comparison:
    """Train with each activation on equal terms, and say whether any is better.

    Args:
        data: Rows of features, with `y`; named columns or a table's file, with `target=`; a text
            file; or a function `train(activation, seed, lr) -> score`. By default, two spirals.
        activations: Names, formula text, functions, modules or activations, or a dict that names
            them. Text may start with "gated" or "learned".
        baseline: One of their names. Each other is tested against it alone, and the winner is
            the best that beats it.
        seeds: Runs at each learning rate: 10, or 5 for text.
        lrs: The learning rates from which each activation gets its own.
        store: An SQLite file that keeps every finished run. The same call resumes from it.
        jobs: The number of joblib workers.
        progress: Whether to show progress. By default, in a terminal or a notebook.
        **options: The task's own. For a table: target, hidden, steps, batch, metric, kind,
            categorical, numeric, ignore, group, time. For text: width, layers, context, steps,
            batch. For either file: encoding. For a function: higher_is_better, which it needs,
            and version.
    """
    require("scipy", "joblib")
    entered = as_candidates(activations)
    if baseline is not None:
        one_of("baseline", baseline, [each.name for each in entered])
    task = make_task(data, y, options, store)
    rates, used_seeds = grid(task, lrs, seeds)
    for candidate in entered:
        task.check(candidate)
    with Runner(task, store, jobs, progress) as runner:
        ranked = contest(runner, entered, rates, used_seeds)
    return Comparison(runner, entered, ranked, rates, [] if baseline is None else [baseline])


def grid(task: Task, lrs: Any, seeds: int | None) -> tuple[list[float], range]:
    rates = rate_grid(task.lrs if lrs is None else lrs)
    count("The number of learning rates", len(rates), 1, 100)
    return rates, range(count("seeds", task.seeds if seeds is None else seeds, 2, 1000))


def contest(
    runner: Runner, entered: Sequence[Candidate], lrs: Sequence[float], seeds: Sequence[int]
) -> list[RateSweep]:
    runs = [Run(each, seed, lr) for each in entered for lr in lrs for seed in seeds]
    results = iter(runner.results(runs, "Training"))
    grids = {each.name: [[next(results) for _ in seeds] for _ in lrs] for each in entered}
    return sweeps(grids, 1 if runner.task.higher_is_better else -1)
