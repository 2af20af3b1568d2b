"""The two losses as autograd nodes. The caller must have checked that kernels can run."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nonlin.formula import Formula
from nonlin.formula.formula import X
from nonlin.kernels.operands import joined, split
from nonlin.ops.elementwise import pointwise
from nonlin.ops.guard import direct_apply, uses_kernel
from nonlin.ops.loss.chunks import chunked_loss
from nonlin.ops.loss.rows import Rows
from nonlin.ops.loss.targets import Targets
from nonlin.ops.rowwise import gradients_of

IDENTITY = Formula([X], [X])


def from_logits(logits: Tensor, targets: Targets) -> Tensor:
    """The float32 loss of a matrix of logits. Saves the logits, and no probabilities."""
    return _shaped(_record_logits(targets.copied().flat(), logits), targets)


def from_projection(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    formula: Formula,
    parameters: Sequence[Any],
    targets: Targets,
    dtype: torch.dtype,
) -> Tensor:
    """The float32 loss of formula(linear(input)), for a 2-D input and a product in `dtype`."""
    tensors, numbers = split(parameters)
    is_number = [type(each) is float for each in parameters]
    grads_in_forward = torch.is_grad_enabled() and allows_grads_in_forward(targets, dtype)
    head = Head(formula, is_number, numbers, targets.copied().flat(), dtype, grads_in_forward)
    return _shaped(_record_projection(head, input, weight, bias, *tensors), targets)


def _shaped(loss: Tensor, targets: Targets) -> Tensor:
    """Unreduced losses are copied, since a view could not be modified or detached in place."""
    return loss.view(targets.labels.shape).clone() if targets.reduction == "none" else loss


def allows_grads_in_forward(targets: Targets, dtype: torch.dtype) -> bool:
    """Whether the gradients can be computed before `grad_output` is known, and scaled later."""
    # float16 gradients would underflow without the factor that a loss scaler gives in backward.
    return targets.reduction != "none" and dtype != torch.float16


def _reduced(losses: Tensor, divisor: Tensor, targets: Targets) -> Tensor:
    if targets.reduction == "none":
        return losses
    return (losses.sum(dtype=torch.float64) / divisor).float()


def _grad_losses(grad_output: Tensor, divisor: Tensor, tokens: int) -> Tensor:
    """If every token is ignored, the mean is NaN and, as in torch, the gradients are zero."""
    return (grad_output / divisor).where(divisor != 0, 0).expand(tokens)


def _without_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    return torch.autocast(tensor.device.type, enabled=False)


def _in_torch(
    function: Callable[..., Tensor], values: Sequence[Any], needed: Sequence[bool], grad: Tensor
) -> list[Tensor | None]:
    """The fallback's gradients, for double backward and for tracing."""
    with _without_autocast(grad):
        return gradients_of(function, values, needed, grad)


class NonlinCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, targets: Targets, logits: Tensor) -> Tensor:
        classes = logits.shape[1]
        ctx.targets, ctx.rows = targets, Rows(IDENTITY, (), targets, classes)
        ctx.table, ctx.divisor = targets.table(classes)
        losses, ctx.statistics = ctx.rows.losses(logits, ctx.table)
        ctx.save_for_backward(logits)
        return _reduced(losses, ctx.divisor, targets)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (logits,) = ctx.saved_tensors
        if torch.is_grad_enabled() or not uses_kernel(logits, grad_output):
            loss = lambda logits: ctx.targets.in_torch(logits.float())  # noqa: E731
            return None, *_in_torch(loss, [logits], [True], grad_output)
        grad_losses = _grad_losses(grad_output, ctx.divisor, len(logits))
        return None, *ctx.rows.gradients(logits, ctx.table, ctx.statistics, grad_losses, (), False)


class Head(NamedTuple):
    """Everything about a projection and its loss except the differentiable tensors."""

    formula: Formula
    is_number: list[bool]
    numbers: list[float]
    targets: Targets
    dtype: torch.dtype
    # Whether forward computes the gradients too, so that backward need not project again.
    grads_in_forward: bool

    def run(
        self, tensors: Sequence[Any], grad_output: Tensor | None, needed: Sequence[bool]
    ) -> tuple[Tensor, list[Tensor | None]]:
        input, weight, bias, *others = tensors
        parameters = joined(self.is_number, others, self.numbers)
        table, divisor = self.targets.table(len(weight))
        rows = Rows(self.formula, parameters, self.targets, len(weight))
        grad_losses = (
            None if grad_output is None else _grad_losses(grad_output, divisor, len(input))
        )
        flags = [*needed[:3], *joined(self.is_number, needed[3:], [False] * len(self.numbers))]
        with _without_autocast(input):
            operands = [input, weight, bias, *parameters]
            losses, grads = chunked_loss(rows, operands, table, self.dtype, grad_losses, flags)
        tensor_grads = [
            g for g, each in zip(grads, operands, strict=True) if type(each) is not float
        ]
        return _reduced(losses, divisor, self.targets), tensor_grads

    def in_torch(self, *tensors: Any) -> Tensor:
        operands: Any = [None if each is None else each.to(self.dtype) for each in tensors[:3]]
        logits = F.linear(*operands)
        parameters = joined(self.is_number, tensors[3:], self.numbers)
        return self.targets.in_torch(pointwise(self.formula, logits.float(), *parameters))


class NonlinLinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, head: Head, *tensors: Any) -> Tensor:
        grads_in_forward = head.grads_in_forward and any(ctx.needs_input_grad)
        needed = [grads_in_forward and each for each in ctx.needs_input_grad[1:]]
        one = tensors[0].new_ones((), dtype=torch.float32) if grads_in_forward else None
        loss, grads = head.run(tensors, one, needed)
        ctx.head, ctx.grads = head, grads if grads_in_forward else None
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return loss

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        # They are scaled in place and returned, so a second backward pass recomputes them.
        grads, ctx.grads, needed = ctx.grads, None, ctx.needs_input_grad[1:]
        if grad_output is None:
            return None, *[None] * len(needed)
        tensors = ctx.saved_tensors
        if torch.is_grad_enabled() or not uses_kernel(grad_output):
            return None, *_in_torch(ctx.head.in_torch, tensors, needed, grad_output)
        if grads is None:
            return None, *ctx.head.run(tensors, grad_output, needed)[1]
        return None, *[None if each is None else each.mul_(grad_output) for each in grads]


_record_logits, _record_projection = map(
    direct_apply, (NonlinCrossEntropy, NonlinLinearCrossEntropy)
)
