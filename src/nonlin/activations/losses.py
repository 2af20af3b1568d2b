"""Cross-entropy, alone or together with the output head before it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nonlin.activations import loss_operator
from nonlin.activations.registry import get
from nonlin.formula import capture
from nonlin.ops import loss, uses_kernel
from nonlin.ops.guard import is_plain_weight, uses_operator

# Below this many logits, torch's few operations are quicker.
_FEWEST_LOGITS = 2**17


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """-log softmax(input)[target], as torch's. Backward keeps the input and nothing of its size."""
    targets = loss.Targets(target, weight, ignore_index, reduction, label_smoothing)
    is_plain = size_average is None and reduce is None and uses_kernel(input)
    if is_plain and input.ndim > 1 and input.numel() >= _FEWEST_LOGITS and input.stride(1) == 1:
        rows, dtype = input.movedim(1, -1), loss_dtype(input.dtype, input.device, weight)
        if dtype and targets.suit(rows.shape[:-1], rows.shape[-1], input.device):
            return loss.from_logits(rows.flatten(0, -2), targets).to(dtype)
    return F.cross_entropy(
        input, target, weight, size_average, ignore_index, reduce, reduction, label_smoothing
    )


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: object = None,
    activation: str | Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """cross_entropy(activation(linear(input)), target), without ever holding the logits whole.

    The arguments are those of torch's function of this name, but `input` may have several leading
    dimensions, which `target` then has too. `options` is accepted and has no effect.

    Args:
        activation: A pointwise function of the logits, such as a soft cap: a name, a formula's
            text, or any function. It may use numbers, and tensors with a value for each class.
    """
    if ignore_index is not None and target.is_floating_point():
        raise RuntimeError("ignore_index cannot be given when the target holds probabilities.")
    ignored = -100 if ignore_index is None else ignore_index
    targets = loss.Targets(target, weight, ignored, reduction, label_smoothing)
    operands = input, linear_weight, linear_bias
    is_text = activation is None or isinstance(activation, str)
    if is_text and (result := _as_operator(*operands, activation, targets)) is not None:
        return result
    function = get(activation) if isinstance(activation, str) else activation
    if (product := _dtype_for_kernels(*operands)) is not None:
        formula = loss.IDENTITY
        parameters: Sequence[Tensor] = ()
        like = input.new_zeros((*[1] * (input.ndim - 1), len(linear_weight)), dtype=product)
        if function is not None:
            formula, parameters, _ = capture(function, like.expand(*input.shape[:-1], -1))
        dtype = loss_dtype(_dtype_after(function, like), input.device, weight)
        if dtype and are_served(input.shape[:-1], linear_weight, parameters, targets):
            rows = input.reshape(-1, input.shape[-1])
            return loss.from_projection(
                rows, *operands[1:], formula, parameters, targets, product
            ).to(dtype)
    return _in_torch(*operands, function, targets)


def _as_operator(
    input: Tensor, weight: Tensor, bias: Tensor | None, activation: Any, targets: loss.Targets
) -> Tensor | None:
    """Under `torch.compile`, if the gradients can be computed together with the loss."""
    if not uses_operator(input, weight, bias) or targets.reduction == "none":
        return None
    product = _dtype_of_product(input, weight, bias)
    if product is None or product is torch.float16 or not loss_operator.can_apply(activation):
        return None
    dtype = loss_dtype(product, input.device, targets.weight)
    if dtype is None or not targets.suit(input.shape[:-1], len(weight), input.device):
        return None
    rows = input.reshape(-1, input.shape[-1])
    return loss_operator.reduced_loss(rows, weight, bias, activation, targets, product).to(dtype)


def are_served(
    rows: tuple[int, ...], weight: Tensor, parameters: Sequence[Any], targets: loss.Targets
) -> bool:
    """Whether the kernels take a head with these rows, and a formula with these parameters."""
    classes, tensors = len(weight), [each for each in parameters if type(each) is not float]
    return (
        uses_kernel(*tensors)
        and all(each.device == weight.device for each in tensors)
        and all(each.ndim <= 2 and each.shape[-1:] in ((), (1,), (classes,)) for each in tensors)
        and all(each.shape[:-1].numel() == 1 for each in tensors)
        and targets.suit(rows, classes, weight.device)
    )


def loss_dtype(
    logits: torch.dtype, device: torch.device, weight: Tensor | None
) -> torch.dtype | None:
    """The dtype of torch's loss, or None where it refuses the class weights."""
    if torch.is_autocast_enabled(device.type):
        return torch.float32
    return logits if weight is None or getattr(weight, "dtype", None) == logits else None


@torch.no_grad()
def _dtype_after(function: Callable[[Tensor], Tensor] | None, row: Tensor) -> torch.dtype:
    return row.dtype if function is None else function(row).dtype


def _dtype_for_kernels(input: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype | None:
    """None unless kernels can run, and torch would accept the projection."""
    is_plain = uses_kernel(input) if bias is None else uses_kernel(input, bias)
    return _dtype_of_product(input, weight, bias) if is_plain and is_plain_weight(weight) else None


def _dtype_of_product(input: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype | None:
    if input.ndim < 1 or weight.shape[1:] != input.shape[-1:] or weight.device != input.device:
        return None
    if not input.numel() or (bias is not None and bias.shape != weight.shape[:1]):
        return None
    if torch.is_autocast_enabled(input.device.type):
        return torch.get_autocast_dtype(input.device.type)
    is_alike = all(each is None or each.dtype == input.dtype for each in (weight, bias))
    return input.dtype if is_alike else None


def _in_torch(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    function: Callable[[Tensor], Tensor] | None,
    targets: loss.Targets,
) -> Tensor:
    if weight.ndim < 2 or (weight.ndim > 2 and input.ndim != 2):
        raise RuntimeError(
            "linear_weight needs the shape (classes, features), or (classes, ..., features) for an "
            f"input of two dimensions, but got {tuple(weight.shape)} and {tuple(input.shape)}."
        )
    logits = F.linear(input, weight.flatten(0, -2), None if bias is None else bias.flatten())
    logits = logits.view(*logits.shape[:-1], *weight.shape[:-1])
    logits = logits if function is None else function(logits)
    if input.ndim <= 2:
        return targets.in_torch(logits)
    is_soft = targets.labels.is_floating_point()
    labels = targets.labels.movedim(-1, 1) if is_soft else targets.labels
    return targets._replace(labels=labels).in_torch(logits.movedim(-1, 1))
