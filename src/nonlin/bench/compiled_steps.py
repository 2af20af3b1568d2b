"""Training steps of language models under torch.compile, with and without `accelerate`."""

import functools
import importlib.util
import itertools

import torch

from nonlin.bench.compiled import settings
from nonlin.bench.conditions import settle_allocator, using_threads
from nonlin.bench.models import GPT2, LLAMA, NO_SLOWER, runners_of, step_memory
from nonlin.bench.suite import PEAK, TRAINING, Case, Options, Suite
from nonlin.bench.targets import at_least, at_most, ratio, where
from nonlin.measure.timing import interleaved
from nonlin.workloads.loading import blaming_the_model
from nonlin.workloads.runner import Runner
from nonlin.workloads.training import Recipe, load_for_training

_MODELS = {source.rpartition("/")[2]: source for source in (GPT2, LLAMA)}


def _cases(options: Options) -> list[Case]:
    if options.is_about_tensors or not (
        options.compile and importlib.util.find_spec("transformers")
    ):
        return []
    choices = itertools.product(
        _MODELS,
        options.dtypes or ["float32"],
        options.threads or [torch.get_num_threads()],
        (PEAK, TRAINING),
    )
    return [
        Case(
            {"model": name, "dtype": dtype, "threads": threads, "measure": measure},
            functools.partial(_measure, name, dtype, threads, measure, options.seconds),
        )
        for name, dtype, threads, measure in choices
    ]


def _measure(name: str, dtype: str, threads: int, measure: str, seconds: float) -> dict[str, float]:
    settle_allocator()
    with using_threads(threads), blaming_the_model(f"cannot measure {name}"):
        runners = _runners(name, dtype, threads)
        if measure == PEAK:
            return {key: step_memory(runner, PEAK) for key, runner in runners.items()}
        calls = {key: runner.training_step for key, runner in runners.items()}
        return interleaved(calls, seconds, warm_up=False)


@functools.lru_cache(maxsize=1)
def _runners(name: str, dtype: str, threads: int) -> dict[str, Runner]:
    workload = load_for_training(
        _MODELS[name], Recipe(batch=4, tokens=512, dtype=getattr(torch, dtype))
    )
    # Without it GPT-2 logs a warning, which breaks the graph.
    vars(workload.model)["loss_type"] = "ForCausalLM"
    runners = runners_of(workload, compile=True)
    runners["nonlin"].model.compile(options=settings())
    del runners["eager"]
    return runners


COMPILED = Suite(
    "compiled",
    "training steps with head and loss on 4 × 512 tokens, all under torch.compile",
    _cases,
    [
        *[
            at_most(
                0.5,
                f"{name}: {PEAK}, of torch.compile's",
                where(ratio("nonlin", "compile"), model=name, measure=PEAK),
            )
            for name in _MODELS
        ],
        at_least(
            NO_SLOWER,
            "speed-up over torch.compile, worst",
            where(ratio("compile", "nonlin"), measure=TRAINING),
        ),
    ],
    baseline="compile",
)
