"""`compare` against a plain torch loop, and the pace of `search`, on scikit-learn's digits."""

import functools
import itertools
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import nn

from nonlin.bench.conditions import settle_allocator, using_threads
from nonlin.bench.suite import Case, Options, Suite
from nonlin.bench.targets import at_least, at_most, ratio, value, where
from nonlin.extras import require

if TYPE_CHECKING:
    from nonlin.studies.table_task import TableTask
    from nonlin.studies.task import Run

MODULES = {
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
}
SEEDS, CANDIDATES = 10, 250
_COMPARE = f"compare 5 activations × {SEEDS} seeds × 5 rates; eager: one seed's time × {SEEDS}"
_SEARCH = f"search, for each of {CANDIDATES} random single units, without the finals"


def plain_loop(task: "TableTask", run: "Run", activation: nn.Module) -> tuple[list[float], float]:
    """One network in ordinary torch, from the same weights and batches: its curve and accuracy."""
    from nonlin.studies.stack import initial_weights
    from nonlin.studies.table_task import CURVE_ROWS, batch_rows

    model = nn.Sequential()
    for weight in initial_weights(task.shapes[run.candidate.gated], run):
        layer = nn.Linear(*weight.T.shape)
        layer.load_state_dict({"weight": weight, "bias": torch.zeros(len(weight))})
        model.extend([activation, layer] if len(model) else [layer])
    adam = torch.optim.Adam(model.parameters(), run.lr)
    schedule = torch.optim.lr_scheduler.LinearLR(adam, 1, 0, task.steps)
    (x, y), watched = task.training, task.validation.head(CURVE_ROWS)
    batches = itertools.chain.from_iterable(batch_rows(run.seed, len(y), task.batch))
    curve, checkpoints = [], run.checkpoints(task.steps)
    for step, rows in enumerate(itertools.islice(batches, task.steps), 1):
        adam.zero_grad()
        F.cross_entropy(model(x[rows]), y[rows]).backward()
        adam.step()
        schedule.step()
        if step in checkpoints:
            curve.append(F.cross_entropy(model(watched.x), watched.y).item())
    return curve, (model(task.test.x).argmax(1) == task.test.y).double().mean().item()


def _digits() -> tuple[Any, Any]:
    require("bench", "sklearn")
    from sklearn.datasets import load_digits

    return load_digits(return_X_y=True)


def time_compare() -> dict[str, float]:
    from nonlin.studies import compare
    from nonlin.studies.candidate import as_candidates
    from nonlin.studies.dataset import make_dataset
    from nonlin.studies.table_task import TableTask
    from nonlin.studies.task import Run

    digits = _digits()
    study = functools.partial(compare, *digits, activations=list(MODULES), progress=False)
    task = TableTask(make_dataset(*digits))
    runs = [Run(each, 0, lr) for each in as_candidates(list(MODULES)) for lr in task.lrs]
    # Neither pays for imports or compiling.
    study(seeds=2, steps=1)
    plain_loop(task, runs[0], nn.ReLU())
    start = perf_counter()
    study(seeds=SEEDS)
    middle = perf_counter()
    for run in runs:
        plain_loop(task, run, MODULES[run.candidate.name]())
    return {"nonlin": middle - start, "eager": (perf_counter() - middle) * SEEDS}


def time_search() -> dict[str, float]:
    """Sampling, screening, compiling, and the first two rounds. The finals' cost is fixed."""
    from nonlin.studies.dataset import make_dataset
    from nonlin.studies.rounds import Plan, shortlist
    from nonlin.studies.runner import Runner
    from nonlin.studies.table_task import TableTask

    task = TableTask(make_dataset(*_digits()))
    with Runner(task, progress=False) as runner:
        start = perf_counter()
        shortlist(runner, Plan(1, CANDIDATES, 5, "random", None), task.lrs)
        return {"nonlin": (perf_counter() - start) / CANDIDATES}


def _on_threads(threads: int, measure: Any) -> dict[str, float]:
    settle_allocator()
    with using_threads(threads):
        return measure()


def _cases(options: Options) -> list[Case]:
    jobs = {_COMPARE: time_compare, _SEARCH: time_search}
    return [
        Case({"job": job, "threads": threads}, functools.partial(_on_threads, threads, jobs[job]))
        for job in ([] if options.is_about_tensors else jobs)
        for threads in options.threads or [torch.get_num_threads()]
    ]


STUDIES = Suite(
    "studies",
    "compare and search on digits, with two hidden layers of 64",
    _cases,
    [
        at_least(10, "compare's speed-up over a plain loop", ratio("eager", "nonlin")),
        at_most(
            60 / 500,
            "time for a candidate, at 500 a minute",
            where(value("nonlin"), job=_SEARCH),
            "s",
        ),
    ],
)
