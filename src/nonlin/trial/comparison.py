"""Comparing a model's results, time and memory before and after `accelerate`."""

from collections.abc import Callable

import torch

from nonlin.loading.training import Recipe
from nonlin.loading.workload import Workload, as_model_error
from nonlin.measure.memory import allocated
from nonlin.models.acceleration import accelerate, restore
from nonlin.models.report import AccelerationReport
from nonlin.trial.agreement import compare, float32_results_of, results_of
from nonlin.trial.capacity import estimate_capacity
from nonlin.trial.costs import measure_costs
from nonlin.trial.report import Trial
from nonlin.workloads.inputs import Inputs
from nonlin.workloads.runner import Runner, copy_sharing_weights

# Beyond this many bytes, the tensors of a step are large enough for every kernel.
_LARGE_STEP, _MAX_GROWTH = 2**29, 256


def run_trial(
    workload: Workload,
    recipe: Recipe,
    seconds: float = 10.0,
    dropout: bool = True,
    memory: int | None = None,
    announce: Callable[[str], object] = lambda _: None,
) -> Trial:
    """Accelerate a copy of the workload's model, and compare it with an unchanged copy.

    Given `memory` in bytes, it also estimates the largest batch of each.
    """
    inputs = workload.inputs.map(lambda tensor: tensor.detach().requires_grad_())
    autocast = recipe.device if recipe.autocast else None
    announce("Running the original")
    with as_model_error(f"cannot run {workload.name} on inputs of shape {inputs.describe()}"):
        before = Runner(copy_sharing_weights(workload.model).eval(), inputs, autocast)
        restore(before.model)
        after = Runner(copy_sharing_weights(before.model), inputs, autocast)
        expected = results_of(before)
        is_16_bit = recipe.autocast or workload.dtype.itemsize < 4
        exact = float32_results_of(before) if is_16_bit else None
    has_loss = bool(expected["loss"])

    def kernels(inputs: Inputs, training: bool = True) -> AccelerationReport:
        with after.autocasting():
            return accelerate(after.model.train(training), dropout=dropout, inputs=inputs)

    announce("Accelerating and checking")
    with as_model_error(f"cannot train {workload.name}"):
        checked = kernels(inputs, training=False).changed
        changes = kernels(inputs)
        agreement = compare(results_of(after), expected, exact)
    del expected, exact

    announce("Measuring time and memory")
    runners = {"before": before, "after": after}
    if has_loss:  # A model with a loss is a whole model, whose inputs need no gradient.
        before.inputs = after.inputs = workload.inputs
    with as_model_error(f"cannot measure {workload.name}"):
        costs = measure_costs(runners, seconds, recipe.device)

    capacity = None
    if memory is not None:
        announce("Estimating the largest batch")
        with as_model_error(f"cannot estimate the largest batch of {workload.name}"):
            batch = _large_batch(before, min(memory, _LARGE_STEP), recipe.device)
            batch = _batch_with_stable_fusions(inputs.with_batch(batch), kernels)
            capacity = estimate_capacity(runners, memory, batch, recipe.device)
    setting = {
        "model": workload.name,
        "dtype": str(workload.dtype).removeprefix("torch."),
        "inputs": inputs.describe(),
        "has_loss": has_loss,
        "lora": recipe.lora,
        "checkpointing": recipe.checkpointing,
        "autocast": recipe.autocast,
        "device": recipe.device,
        "threads": torch.get_num_threads(),
        "kernels_checked": len(checked),
    }
    before_cost, after_cost = costs["before"], costs["after"]
    return Trial(setting, workload.notes, changes, agreement, before_cost, after_cost, capacity)


def _large_batch(runner: Runner, memory: int, device: str) -> int:
    """A batch size whose step uses a good part of `memory`. A tiny batch would get no kernels."""
    inputs = runner.inputs
    peak = allocated(runner.training_step, device=device).peak
    return inputs.batch * max(1, min(memory // max(2 * peak, 1), _MAX_GROWTH))


def _batch_with_stable_fusions(
    inputs: Inputs, kernels: Callable[[Inputs], AccelerationReport]
) -> int:
    """A batch size that gets the same kernels as its double, so that extrapolating is valid."""

    def fused(batch: int) -> set[tuple[str, str | None]]:
        return {(each.path, each.formula) for each in kernels(inputs.with_batch(batch)).changed}

    # The growth from one sample to two can understate that of larger batches.
    batch = max(inputs.batch // 2, min(inputs.batch, 2))
    known = fused(batch)
    while batch < 8 * inputs.batch and known != (known := fused(2 * batch)):
        batch *= 2
    return batch
