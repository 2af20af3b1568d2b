"""`nonlin.search`."""

import os
from collections.abc import Sequence
from typing import Any

from nonlin.extras import require
from nonlin.studies.candidate import as_candidates
from nonlin.studies.checks import count
from nonlin.studies.comparison import grid, run_sweeps
from nonlin.studies.rounds import BASELINES, Plan, shortlist
from nonlin.studies.runner import Runner
from nonlin.studies.search_report import Search
from nonlin.studies.tasks import make_task


def search(
    data: Any = None,
    y: Any = None,
    *,
    units: int = 1,
    candidates: int | None = None,
    finalists: int = 5,
    sampler: Any = None,
    storage: Any = None,
    seeds: int | None = None,
    lrs: Sequence[float] | None = None,
    store: str | os.PathLike[str] | None = None,
    jobs: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Search:
    """Look for a new activation, and test the best against ReLU, GELU and SiLU on unseen data.

    The task and the remaining arguments are those of `nonlin.compare`.

    Args:
        units: How many binary(unary, unary) units a formula has.
        candidates: How many to train. By default all single-unit formulas, or 300 with a sampler.
        finalists: How many of them are tested against the baselines.
        sampler: "tpe", "random" or an Optuna sampler. The default for more than one unit is "tpe".
        storage: The URL of an Optuna database, or a storage, through which workers share a search.
    """
    plan = Plan(
        count("units", units, 1, 6),
        None if candidates is None else count("candidates", candidates, 1, 10**6),
        count("finalists", finalists, 1, 100),
        "tpe" if sampler is None and (units > 1 or storage is not None) else sampler,
        storage,
    )
    require("studies", "scipy", "joblib", *([] if plan.sampler is None else ["optuna"]))
    task = make_task(data, y, options, store)
    rates, fresh_seeds = grid(task, lrs, seeds)
    with Runner(task, store, jobs, progress) as runner:
        found = shortlist(runner, plan, rates)
        compared = [*as_candidates(BASELINES), *found.finalists]
        ranked = run_sweeps(runner, compared, rates, fresh_seeds)
    return Search(runner, compared, ranked, rates, found)
