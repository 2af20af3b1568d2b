"""`linear_cross_entropy` as a custom operator, which `torch.compile` can put in a graph.

It takes the activation as text, so a graph is the same in every process, as torch's caches need.
"""

from itertools import compress
from typing import Any

import torch
from torch import Tensor

from nonlin.activations.registry import get
from nonlin.formula import Formula
from nonlin.kernels.plain import constant_to_compiler
from nonlin.ops import loss


def reduced_loss(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    targets: loss.Targets,
    dtype: torch.dtype,
) -> Tensor:
    """The float32 mean or sum of the losses, for a 2-D input and a product in `dtype`."""
    operands = input, weight, bias
    needed = [torch.is_grad_enabled() and e is not None and e.requires_grad for e in operands]
    return _with_gradients(*operands, activation, *targets.flat(), dtype, needed)[0]


def supports(activation: Any, targets: loss.Targets, dtype: torch.dtype) -> bool:
    """The operator computes gradients in forward, and takes no activation but one given as text."""
    is_text = activation is None or isinstance(activation, str)
    return is_text and loss.allows_grads_in_forward(targets, dtype) and _has_formula(activation)


@constant_to_compiler
def _has_formula(activation: str | None) -> bool:
    return _formula(activation) is not None


def _formula(activation: str | None) -> Formula | None:
    return loss.IDENTITY if activation is None else get(activation).default_formula


@torch.library.custom_op("nonlin::linear_cross_entropy", mutates_args=())
def _with_gradients(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    labels: Tensor,
    class_weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    dtype: torch.dtype,
    needed: list[bool],
) -> list[Tensor]:
    """The loss, followed by the needed gradients."""
    targets = loss.Targets(labels, class_weight, ignore_index, reduction, label_smoothing)
    formula: Any = _formula(activation)
    head = loss.Head(formula, [], [], targets.copied(), dtype, grads_in_forward=True)
    one = input.new_ones((), dtype=torch.float32) if any(needed) else None
    value, grads = head.run([input, weight, bias], one, needed)
    return [value, *[each for each in grads if each is not None]]


@_with_gradients.register_fake
def _(*arguments: Any) -> list[Tensor]:
    shapes = [each.shape for each in compress(arguments, arguments[-1])]
    return [arguments[0].new_empty(shape, dtype=torch.float32) for shape in ((), *shapes)]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.needed = inputs[-1]
    ctx.save_for_backward(*output[1:])


def _backward(ctx: Any, grad_outputs: list[Tensor]) -> tuple[Tensor | None, ...]:
    saved = iter(ctx.saved_tensors)
    grads = [next(saved) * grad_outputs[0] if each else None for each in ctx.needed]
    return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))


_with_gradients.register_autograd(_backward, setup_context=_setup_context)
