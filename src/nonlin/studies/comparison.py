"""`nonlin.compare`."""

import os
from collections.abc import Sequence
from typing import Any

from nonlin.extras import require
from nonlin.studies.candidate import Candidate, as_candidates
from nonlin.studies.checks import count, one_of, rate_grid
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
    """Train with each activation under equal conditions, and test whether any is better.

    Args:
        data: Rows of features, with `y`; named columns or a table's file, with `target=`; a text
            file; or a function `train(activation, seed, lr) -> score`. By default, two spirals.
        activations: Names, formula text, functions, modules or activations, or a dict that names
            them. Text may start with "gated" or "learned".
        baseline: The name of one activation. The others are tested only against it, and the winner
            is the best that beats it.
        seeds: Runs at each learning rate: 10, or 5 for text.
        lrs: The learning rates to try. Each activation is tested at its best one.
        store: An SQLite file that keeps every finished run. The same call resumes from it.
        jobs: The number of joblib workers.
        progress: Whether to show progress. By default, in a terminal or a notebook.
        **options: Task options. For a table: target, hidden, steps, batch, metric, kind,
            categorical, numeric, ignore, group, time. For text: width, layers, context, steps,
            batch. For either file: encoding. For a function: higher_is_better, which is
            required, and version.
    """
    require("studies", "scipy", "joblib")
    candidates = as_candidates(activations)
    if baseline is not None:
        one_of("baseline", baseline, [each.name for each in candidates])
    task = make_task(data, y, options, store)
    rates, used_seeds = grid(task, lrs, seeds)
    for candidate in candidates:
        task.check(candidate)
    with Runner(task, store, jobs, progress) as runner:
        ranked = run_sweeps(runner, candidates, rates, used_seeds)
    return Comparison(runner, candidates, ranked, rates, [] if baseline is None else [baseline])


def grid(task: Task, lrs: Any, seeds: int | None) -> tuple[list[float], range]:
    """The validated learning rates and seeds, with the task's defaults."""
    rates = rate_grid(task.lrs if lrs is None else lrs)
    count("The number of learning rates", len(rates), 1, 100)
    return rates, range(count("seeds", task.seeds if seeds is None else seeds, 2, 1000))


def run_sweeps(
    runner: Runner, candidates: Sequence[Candidate], lrs: Sequence[float], seeds: Sequence[int]
) -> list[RateSweep]:
    """Train every candidate at every rate and seed. The best comes first."""
    runs = [Run(each, seed, lr) for each in candidates for lr in lrs for seed in seeds]
    results = iter(runner.results(runs, "Training"))
    grids = {each.name: [[next(results) for _ in seeds] for _ in lrs] for each in candidates}
    return sweeps(grids, runner.task.sign)
