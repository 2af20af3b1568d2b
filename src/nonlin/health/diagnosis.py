"""`diagnose`."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from nonlin.health.batches import apply_loss, each_batch, split, unwrapped
from nonlin.health.findings import LOSS, Thresholds
from nonlin.health.masks import without_padding
from nonlin.health.report import Diagnosis
from nonlin.health.watcher import Watcher
from nonlin.models.acceleration import require_module
from nonlin.workloads.preserving import preserved
from nonlin.workloads.runner import float_tensors


def diagnose(
    model: nn.Module,
    batches: Any,
    loss: Callable[..., Tensor] | None = None,
    *,
    thresholds: Thresholds | Mapping[str, float] | None = None,
    max_batches: int | None = None,
) -> Diagnosis:
    """Measure every activation of a model on some data, and report why it does not learn.

    The model runs in its current mode (train or eval). It and the random state are left unchanged.

    Args:
        batches: An iterable of tensors, tuples or dicts. A tuple's first items are the model's
            required arguments, and the rest are targets.
        loss: Called with the output and then the targets, or the dict. Without a loss, backward
            starts from the `loss` that the model returns, or a random projection of its outputs.
        thresholds: Any of the fields of `Thresholds`.
        max_batches: Stop after this many batches.
    """
    require_module(model, "diagnose")
    thresholds = Thresholds.of(thresholds)
    if max_batches is not None and max_batches < 1:
        raise ValueError(f"max_batches must be at least 1, but got {max_batches!r}.")
    watcher, root = Watcher(model), unwrapped(model)
    generator = torch.Generator().manual_seed(0)
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        preserved(model),
        _unfrozen(model),
        watcher.hooked(root),
    ):
        for batch in itertools.islice(each_batch(batches), max_batches):
            _run(watcher, root, batch, loss, generator)
    return Diagnosis.of(model, watcher.record, thresholds)


def _run(
    watcher: Watcher, root: nn.Module, batch: object, loss: Any, generator: torch.Generator
) -> None:
    """One forward and backward pass."""
    inputs, targets = split(batch, root, loss)
    watcher.begin(root, inputs.args, inputs.kwargs)
    output = root(*inputs.args, **inputs.kwargs)
    watcher.end(root, output)
    value = output.get("loss") if isinstance(output, Mapping) else None
    if loss is not None:
        with watcher.in_loss(root):
            value = apply_loss(loss, output, targets)
    outputs = list(float_tensors(value))
    if outputs and watcher.record.non_finite is None and not outputs[0].isfinite().all():
        watcher.record.non_finite = LOSS, "arithmetic"
    outputs = [each for each in outputs or float_tensors(output) if each.requires_grad]
    grad_outputs = [_grad_output(each, watcher, generator) for each in outputs]
    try:
        if outputs and watcher.gradients.edges:
            # Hooks read the gradients at the layers' outputs. Weight gradients are not needed.
            torch.autograd.grad(outputs, watcher.gradients.edges, grad_outputs, allow_unused=True)
    except RuntimeError as error:
        if "use_reentrant" not in str(error):
            raise
        watcher.record.unseen["the gradients"] = "use checkpoint(use_reentrant=False) to see them"
    else:
        watcher.gradients.finish()


def _grad_output(output: Tensor, watcher: Watcher, generator: torch.Generator) -> Tensor:
    """A random grad_output. That of a plain sum would vanish behind a norm or a softmax."""
    if output.numel() == 1:
        return torch.ones_like(output)
    noise = torch.rand(output.shape, generator=generator, device="cpu").sub_(0.5)
    return without_padding(noise.mul_((12 / output.numel()) ** 0.5), watcher.mask).to(output)


@contextmanager
def _unfrozen(model: nn.Module) -> Iterator[None]:
    """Unfreeze a fully frozen model for a while, or there would be no gradient to measure."""
    parameters = [each for each in model.parameters() if each.is_floating_point()]
    is_frozen = not any(each.requires_grad or each.is_inference() for each in parameters)
    try:
        for each in parameters if is_frozen else ():
            each.requires_grad_()
        yield
    finally:
        for each in parameters if is_frozen else ():
            each.requires_grad_(False)
