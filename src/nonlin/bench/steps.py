"""Whole training steps of language models, with head and loss, before and after `accelerate`."""

import functools
import importlib.util
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from nonlin.bench.conditions import settle_allocator, using_threads
from nonlin.bench.models import GPT2, LLAMA, step_memory
from nonlin.bench.suite import PEAK, TRAINING, Case, Options, Suite
from nonlin.bench.targets import at_most, ratio, where
from nonlin.measure.timing import interleaved
from nonlin.models import accelerate
from nonlin.workloads.loading import blaming_the_model
from nonlin.workloads.runner import Runner, twin
from nonlin.workloads.training import Recipe, load_for_training


@dataclass(frozen=True)
class Step:
    """A way to train a model, and the share of eager's peak memory that it should stay within."""

    name: str
    source: str
    recipe: Recipe
    peak: float

    @property
    def is_available(self) -> bool:
        packages = ("transformers", "peft") if self.recipe.lora else ("transformers",)
        return all(map(importlib.util.find_spec, packages))


_FULL = Recipe(batch=4, tokens=512)
_LORA = replace(_FULL, lora=True)

_STEPS = (
    Step("distilgpt2", GPT2, _FULL, 0.30),
    Step("SmolLM2-135M", LLAMA, _FULL, 0.42),
    Step("SmolLM2, LoRA", LLAMA, _LORA, 0.42),
    Step("SmolLM2, LoRA, checkpointed", LLAMA, replace(_LORA, checkpointing=True), 0.20),
)


def step_suite(steps: Sequence[Step]) -> Suite:
    return Suite(
        "steps",
        "training steps with head and loss on 4 × 512 tokens, "
        "with gradients but without weights or an optimiser",
        functools.partial(_cases, steps),
        [
            at_most(
                step.peak,
                f"{step.name}: {PEAK}, of eager's",
                where(ratio("nonlin", "eager"), model=step.name, measure=PEAK),
            )
            for step in steps
        ],
        baseline="eager",
    )


def _cases(steps: Sequence[Step], options: Options) -> list[Case]:
    if options.is_about_tensors:
        return []
    choices = itertools.product(
        [step for step in steps if step.is_available],
        options.dtypes or ["float32"],
        options.threads or [torch.get_num_threads()],
        (PEAK, TRAINING),
    )
    return [
        Case(
            {"model": step.name, "dtype": dtype, "threads": threads, "measure": measure},
            functools.partial(_measure, step, dtype, threads, measure, options.seconds),
        )
        for step, dtype, threads, measure in choices
    ]


def _measure(
    step: Step, dtype: str, threads: int, measure: str, seconds: float
) -> dict[str, float]:
    settle_allocator()
    workload = load_for_training(step.source, replace(step.recipe, dtype=getattr(torch, dtype)))
    with using_threads(threads), blaming_the_model(f"cannot measure {step.name}"):
        models = {"nonlin": twin(workload.model), "eager": workload.model}
        accelerate(models["nonlin"])
        runners = {name: Runner(model, workload.inputs) for name, model in models.items()}
        if measure == PEAK:
            return {name: step_memory(runner, PEAK) for name, runner in runners.items()}
        calls = {name: runner.training_step for name, runner in runners.items()}
        # A step takes seconds, and the median leaves out a slow first round.
        return interleaved(calls, seconds, warm_up=False)


STEPS = step_suite(_STEPS)
