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
from nonlin.ops.linear.block import shapes_match

# With fewer logits, or shorter rows of them, torch's functions are faster and need little memory.
_FEWEST_LOGITS, _FEWEST_CLASSES = 2**19, 32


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
    """-log softmax(input)[target], as in torch. Saves the input, but no probabilities."""
    targets = loss.Targets(target, weight, ignore_index, reduction, label_smoothing)
    is_plain = size_average is None and reduce is None and uses_kernel(input)
    has_dense_rows = is_plain and input.ndim > 1 and input.stride(1) == 1
    if has_dense_rows and _is_large(input.numel(), input.size(1)):
        rows, dtype = input.movedim(1, -1), loss_dtype(input.dtype, input.device, weight)
        if dtype and targets.are_supported(rows.shape[:-1], rows.shape[-1], input.device):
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
    """cross_entropy(activation(linear(input)), target), without materialising all the logits.

    The arguments are those of torch's function of this name, but `input` may have several leading
    dimensions, which `target` then has too. `options` is accepted and has no effect.

    Args:
        activation: A pointwise function of the logits, such as a soft cap: a name, a formula's
            text, or any function. It may use numbers, and tensors with a value for each class.
    """
    if isinstance(input, torch.fx.Proxy):  # fx cannot trace the tests of shapes below.
        named = {"linear_bias": linear_bias, "weight": weight, "reduction": reduction}
        named |= {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
        arguments = (input, linear_weight, target), {**named, "activation": activation}
        return input.tracer.create_proxy("call_function", linear_cross_entropy, *arguments)
    if ignore_index is not None and target.is_floating_point():
        raise RuntimeError("ignore_index cannot be given when the target holds probabilities.")
    ignored = -100 if ignore_index is None else ignore_index
    targets = loss.Targets(target, weight, ignored, reduction, label_smoothing)
    operands = input, linear_weight, linear_bias
    function = get(activation) if isinstance(activation, str) else activation
    # Under torch.compile the kernels run inside a custom operator.
    as_operator = uses_operator(*operands)
    if not (as_operator or _are_plain(*operands)):
        return _in_torch(*operands, function, targets)
    # The operator takes any size, since a test of a symbolic size would add a guard.
    classes = linear_weight.shape[:1].numel()
    is_small = not (as_operator or _is_large(input.shape[:-1].numel() * classes, classes))
    if is_small and function is None:
        return _in_torch(*operands, function, targets)
    product = _dtype_of_product(*operands)
    if product is None or (
        as_operator and not loss_operator.supports(activation, targets, product)
    ):
        return _in_torch(*operands, function, targets)

    formula, logits_dtype = loss.IDENTITY, product
    parameters: Sequence[Tensor] = ()
    if function is not None and not as_operator:  # Also for a small input, to reject it alike.
        row = input.new_zeros((*[1] * (input.ndim - 1), len(linear_weight)), dtype=product)
        formula, parameters, _ = capture(function, row.expand(*input.shape[:-1], -1))
        with torch.no_grad():
            logits_dtype = function(row).dtype
    dtype = loss_dtype(logits_dtype, input.device, weight)
    is_supported = (
        kernels_support(input.shape[:-1], linear_weight, parameters, targets)
        if parameters
        else targets.are_supported(input.shape[:-1], len(linear_weight), input.device)
    )
    if is_small or dtype is None or not is_supported:
        return _in_torch(*operands, function, targets)

    operands = input.reshape(-1, input.shape[-1]), linear_weight, linear_bias
    if as_operator:
        text: Any = activation
        return loss_operator.reduced_loss(*operands, text, targets, product).to(dtype)
    return loss.from_projection(*operands, formula, parameters, targets, product).to(dtype)


def kernels_support(
    rows: tuple[int, ...], weight: Tensor, parameters: Sequence[Any], targets: loss.Targets
) -> bool:
    """Whether the kernels support these targets, and a formula with these parameters."""
    classes, tensors = len(weight), [each for each in parameters if type(each) is not float]
    return (
        uses_kernel(*tensors)
        and all(each.device == weight.device for each in tensors)
        and all(each.ndim <= 2 and each.shape[-1:] in ((), (1,), (classes,)) for each in tensors)
        and all(each.shape[:-1].numel() == 1 for each in tensors)
        and targets.are_supported(rows, classes, weight.device)
    )


def loss_dtype(
    logits: torch.dtype, device: torch.device, weight: Tensor | None
) -> torch.dtype | None:
    """The dtype of torch's loss, or None if torch would reject the class weights' dtype."""
    if torch.is_autocast_enabled(device.type):
        return torch.float32
    return logits if weight is None or getattr(weight, "dtype", None) == logits else None


def _is_large(logits: int, classes: int) -> bool:
    return logits >= _FEWEST_LOGITS and classes >= _FEWEST_CLASSES


def _are_plain(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    is_plain = uses_kernel(input) if bias is None else uses_kernel(input, bias)
    return is_plain and is_plain_weight(weight)


def _dtype_of_product(input: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype | None:
    """The dtype of `F.linear`, or None for an empty input and for arguments that it rejects."""
    if input.ndim < 1 or not input.numel() or weight.device != input.device:
        return None
    if not shapes_match(input.shape, weight, bias):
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
    if weight.ndim == 2:
        logits = F.linear(input, weight, bias)
    else:
        logits = F.linear(input, weight.flatten(0, -2), None if bias is None else bias.flatten())
        logits = logits.unflatten(-1, weight.shape[:-1])
    logits = logits if function is None else function(logits)
    if input.ndim <= 2:
        return targets.in_torch(logits)
    is_soft = targets.labels.is_floating_point()
    labels = targets.labels.movedim(-1, 1) if is_soft else targets.labels
    return targets._replace(labels=labels).in_torch(logits.movedim(-1, 1))
