"""Whole training steps of language models, with head and loss, before and after `accelerate`."""

import functools
import importlib.util
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from nonlin.bench.conditions import settle_allocator, using_threads
from nonlin.bench.limit import beside_limit, multiply_adds, share_of_limit
from nonlin.bench.models import GPT2, LLAMA, runners_of, step_memory
from nonlin.bench.suite import PEAK, TRAINING, Case, Options, Suite
from nonlin.bench.targets import at_least, at_most, over_both_peers, ratio, where
from nonlin.workloads.loading import blaming_the_model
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
    Step("distilgpt2, LoRA", GPT2, _LORA, 0.30),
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
        ]
        + [
            at_least(
                0.72, "share of the limit, worst step", where(share_of_limit, model=_stores_all)
            ),
            over_both_peers(),
        ],
        baseline="eager",
    )


def _stores_all(name: str) -> bool:
    """A checkpoint's second run is no useful work."""
    return "checkpointed" not in name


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
            functools.partial(_measure, step, dtype, threads, measure, options),
        )
        for step, dtype, threads, measure in choices
    ]


def _measure(
    step: Step, dtype: str, threads: int, measure: str, options: Options
) -> dict[str, float]:
    settle_allocator()
    workload = load_for_training(step.source, replace(step.recipe, dtype=getattr(torch, dtype)))
    with using_threads(threads), blaming_the_model(f"cannot measure {step.name}"):
        runners = runners_of(workload, options.compile and measure == TRAINING)
        if measure == PEAK:
            return {name: step_memory(runner, PEAK) for name, runner in runners.items()}
        calls = {name: runner.training_step for name, runner in runners.items()}
        # A step takes seconds, and the median leaves out a slow first round.
        return beside_limit(calls, multiply_adds(calls["eager"]), options.seconds, warm_up=False)


STEPS = step_suite(_STEPS)
