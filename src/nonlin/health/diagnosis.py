"""`diagnose`."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from nonlin.health.batches import apply_loss, each_batch, split, unwrapped
from nonlin.health.findings import Thresholds
from nonlin.health.masks import without_padding
from nonlin.health.outputs import LOSS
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
    """Measure every activation of a model on some data, and say what keeps it from learning.

    The model runs in the mode that it is in, and is left as it was, as is the random state.

    Args:
        batches: An iterable of tensors, tuples or dicts. A tuple's first items are the model's
            required arguments, and the rest are targets.
        loss: Called with the output and then the targets, or the dict. Without one, the gradient
            is that of the model's own `loss`, or of a random projection of its outputs.
        thresholds: Any of the fields of `Thresholds`.
        max_batches: Stop after this many.
    """
    require_module(model, "diagnose")
    limits = Thresholds.of(thresholds)
    if max_batches is not None and max_batches < 1:
        raise ValueError(f"max_batches must be at least 1, but got {max_batches!r}.")
    watcher, root = Watcher(model), unwrapped(model)
    probe = torch.Generator().manual_seed(0)
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        preserved(model),
        _thawed(model),
        watcher.hooked(root),
    ):
        for batch in itertools.islice(each_batch(batches), max_batches):
            _run(watcher, root, batch, loss, probe)
    return Diagnosis.of(model, watcher.record, limits)


def _run(
    watcher: Watcher, root: nn.Module, batch: object, loss: Any, probe: torch.Generator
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
    ends = list(float_tensors(value))
    if ends and watcher.record.non_finite is None and not ends[0].isfinite().all():
        watcher.record.non_finite = LOSS, "arithmetic"
    ends = [each for each in ends or float_tensors(output) if each.requires_grad]
    directions = [_direction(each, watcher, probe) for each in ends]
    try:
        if ends and watcher.gradients.edges:
            # Hooks take the gradients at the layers' outputs. Those of the weights are not needed.
            torch.autograd.grad(ends, watcher.gradients.edges, directions, allow_unused=True)
    except RuntimeError as error:
        if "use_reentrant" not in str(error):
            raise
        watcher.record.unseen["the gradients"] = "checkpoint with use_reentrant=False to see them"
    else:
        watcher.gradients.settle()


def _direction(output: Tensor, watcher: Watcher, probe: torch.Generator) -> Tensor:
    """Random, since the gradient of a plain sum would vanish behind a norm or a softmax."""
    if output.numel() == 1:
        return torch.ones_like(output)
    noise = torch.rand(output.shape, generator=probe, device="cpu").sub_(0.5)
    return without_padding(noise.mul_((12 / output.numel()) ** 0.5), watcher.mask).to(output)


@contextmanager
def _thawed(model: nn.Module) -> Iterator[None]:
    """A model that is frozen as a whole would have no gradient to measure."""
    parameters = [each for each in model.parameters() if each.is_floating_point()]
    is_frozen = not any(each.requires_grad or each.is_inference() for each in parameters)
    try:
        for each in parameters if is_frozen else ():
            each.requires_grad_()
        yield
    finally:
        for each in parameters if is_frozen else ():
            each.requires_grad_(False)
