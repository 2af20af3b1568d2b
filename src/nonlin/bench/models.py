"""Whole models: eager, under torch.compile, and after `accelerate`."""

import functools
import importlib.util
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from nonlin.bench.compiled import settings
from nonlin.bench.conditions import settle_allocator, using_threads
from nonlin.bench.suite import HELD, INFERENCE, PEAK, TRAINING, Case, Cell, Options, Target
from nonlin.loading.workload import Workload, as_model_error, load
from nonlin.measure.memory import allocated
from nonlin.measure.timing import interleaved
from nonlin.models import accelerate
from nonlin.workloads.inputs import Sizes
from nonlin.workloads.runner import Runner, copy_sharing_weights

# Two runs of the same code differ by about this much.
NO_SLOWER = 0.98


@dataclass(frozen=True)
class Subject:
    """A model at one size of input, and for each measure the ratio to eager that it should keep."""

    name: str
    source: str
    sizes: Sizes
    goals: tuple[tuple[str, float], ...]
    package: str = "transformers"

    @property
    def is_available(self) -> bool:
        return importlib.util.find_spec(self.package) is not None


def _whole(source: str, held: float, training: float, inference: float) -> Subject:
    goals = ((HELD, held), (PEAK, 1.0), (TRAINING, training), (INFERENCE, inference))
    return Subject(source.rpartition("/")[2], source, Sizes(8, 128), goals)


def _one_token(source: str) -> Subject:
    name = f"{source.rpartition('/')[2]}, one token"
    return Subject(name, source, Sizes(1, 1), ((INFERENCE, NO_SLOWER),))


GPT2, LLAMA = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
BERT = "google-bert/bert-base-uncased"
_TINY_GOALS = ((HELD, 1.0), (TRAINING, NO_SLOWER), (INFERENCE, NO_SLOWER))

SUBJECTS = (
    _whole(GPT2, held=0.50, training=1.3, inference=1.2),
    _whole(LLAMA, held=0.55, training=1.15, inference=1.08),
    _whole(BERT, held=0.75, training=1.1, inference=NO_SLOWER),
    _one_token(GPT2),
    _one_token(LLAMA),
    Subject("tiny transformer", "nonlin.workloads.demo:tiny", Sizes(2, 16), _TINY_GOALS, "torch"),
)


def model_cases(options: Options, subjects: Sequence[Subject] = SUBJECTS) -> list[Case]:
    if options.is_about_tensors:
        return []
    choices = itertools.product(
        [subject for subject in subjects if subject.is_available],
        options.dtypes or ["float32"],
        options.threads or [torch.get_num_threads()],
    )
    return [
        Case(
            {"model": subject.name, "dtype": dtype, "threads": threads, "measure": measure},
            functools.partial(_measure, subject, dtype, threads, measure, options),
        )
        for subject, dtype, threads in choices
        for measure, _ in subject.goals
    ]


def _measure(
    subject: Subject, dtype: str, threads: int, measure: str, options: Options
) -> dict[str, float]:
    settle_allocator()
    advice = " (if torch.compile failed, pass --no-compile)" if options.compile else ""
    with using_threads(threads), as_model_error(f"cannot measure {subject.name}{advice}"):
        runners = runners_for(subject.source, subject.sizes, dtype, threads, options.compile)
        if measure in (HELD, PEAK):
            return {name: step_memory(runner, measure) for name, runner in runners.items()}
        step = Runner.training_step if measure == TRAINING else Runner.infer
        calls = {name: functools.partial(step, runner) for name, runner in runners.items()}
        return interleaved(calls, options.seconds)


def step_memory(runner: Runner, measure: str) -> int:
    runner.training_step()  # The first step compiles and fills caches.
    use = allocated(runner.objective, then=runner.backward)
    return use.held if measure == HELD else use.peak


@functools.lru_cache(maxsize=1)
def runners_for(
    source: str, sizes: Sizes, dtype: str, threads: int, compile: bool
) -> dict[str, Runner]:
    """Copies that share their weights. What torch.compile builds depends on the thread count."""
    return runners_of(load(source, sizes, getattr(torch, dtype)), compile)


def runners_of(workload: Workload, compile: bool) -> dict[str, Runner]:
    models = {"nonlin": copy_sharing_weights(workload.model), "eager": workload.model}
    accelerate(models["nonlin"])
    if compile:
        torch.compiler.reset()
        models["compile"] = copy_sharing_weights(workload.model)
        models["compile"].compile(options=settings())
    return {name: Runner(model, workload.inputs) for name, model in models.items()}


def model_targets(subjects: Sequence[Subject] = SUBJECTS) -> list[Target]:
    return [
        _target(subject.name, measure, bound)
        for subject in subjects
        if subject.is_available
        for measure, bound in subject.goals
    ]


def _target(model: str, measure: str, bound: float) -> Target:
    is_speed = measure in (TRAINING, INFERENCE)
    worst: Callable[..., float] = min if is_speed else max

    def figure(cells: Sequence[Cell]) -> float:
        ours = [c for c in cells if (c.labels["model"], c.labels["measure"]) == (model, measure)]
        top, bottom = ("eager", "nonlin") if is_speed else ("nonlin", "eager")
        return worst((cell.ratios(bottom)[top] for cell in ours), default=math.nan)

    relation = "speed-up over eager" if is_speed else "of eager's"
    return Target(f"{model}: {measure}, {relation}", figure, bound, higher_is_better=is_speed)
