"""Whole training steps of language models, with head and loss, before and after `accelerate`."""

import functools
import importlib.util
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from nonlin.bench.compiled import settings
from nonlin.bench.conditions import settle_allocator, using_threads
from nonlin.bench.limit import beside_limit, multiply_adds, share_of_limit
from nonlin.bench.models import GPT2, LLAMA, NO_SLOWER, runners_of, step_memory
from nonlin.bench.suite import PEAK, TRAINING, Case, Options, Suite, Target
from nonlin.bench.targets import at_least, at_most, over_both_peers, ratio, where
from nonlin.loading.training import Recipe, load_for_training
from nonlin.loading.workload import as_model_error
from nonlin.workloads.runner import Runner

BOTH = "nonlin + compile"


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

    @property
    def is_also_compiled(self) -> bool:
        """Compiling a model takes minutes, so the LoRA steps leave it out."""
        return not self.recipe.lora


_FULL = Recipe(batch=4, tokens=512)
_LORA = replace(_FULL, lora=True)

_STEPS = (
    Step("distilgpt2", GPT2, _FULL, 0.30),
    Step("SmolLM2-135M", LLAMA, _FULL, 0.42),
    Step("distilgpt2, LoRA", GPT2, _LORA, 0.30),
    Step("SmolLM2, LoRA", LLAMA, _LORA, 0.42),
    Step("SmolLM2, LoRA, checkpointed", LLAMA, replace(_LORA, checkpointing=True), 0.20),
)


def step_suite(steps: Sequence[Step]) -> Suite:
    description = "training steps with head and loss on 4 × 512 tokens, also under torch.compile"
    return Suite("steps", description, functools.partial(_cases, steps), _targets(steps))


def _targets(steps: Sequence[Step]) -> list[Target]:
    # A checkpoint's second forward pass is not useful work.
    not_checkpointed = {step.name for step in steps if not step.recipe.checkpointing}.__contains__
    return [
        *(
            at_most(
                step.peak,
                f"{step.name}: {PEAK}, of eager's",
                where(ratio("nonlin", "eager"), model=step.name, measure=PEAK),
            )
            for step in steps
        ),
        at_least(0.72, "share of the limit, worst", where(share_of_limit, model=not_checkpointed)),
        over_both_peers(),
        at_most(
            0.5,
            f"{BOTH}: {PEAK}, of torch.compile's, worst",
            where(ratio(BOTH, "compile"), measure=PEAK),
        ),
        at_least(
            NO_SLOWER,
            f"{BOTH}: speed-up over torch.compile, worst",
            where(ratio("compile", BOTH), measure=TRAINING),
        ),
    ]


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
    with using_threads(threads), as_model_error(f"cannot measure {step.name}"):
        runners = _runners(step, dtype, threads, options.compile and step.is_also_compiled)
        if measure == PEAK:
            return {name: step_memory(runner, PEAK) for name, runner in runners.items()}
        calls = {name: runner.training_step for name, runner in runners.items()}
        # Measuring the peak has warmed them up.
        return beside_limit(calls, multiply_adds(calls["eager"]), options.seconds, warm_up=False)


@functools.lru_cache(maxsize=1)
def _runners(step: Step, dtype: str, threads: int, compile: bool) -> dict[str, Runner]:
    """What torch.compile builds depends on the thread count."""
    workload = load_for_training(step.source, replace(step.recipe, dtype=getattr(torch, dtype)))
    if not compile:
        return runners_of(workload, compile=False)
    # Without it GPT-2 logs a warning, which breaks the graph.
    vars(workload.model)["loss_type"] = "ForCausalLM"
    both = runners_of(workload, compile=False)["nonlin"]
    both.model.compile(options=settings())
    return runners_of(workload, compile=True) | {BOTH: both}


STEPS = step_suite(_STEPS)
