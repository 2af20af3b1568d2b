"""nonlin's product as a custom operator, which `torch.compile` can put in a graph."""

from typing import Any

import torch
from torch import Tensor

from nonlin.kernels.matmul import engines
from nonlin.kernels.plain import constant_to_compiler
from nonlin.ops.guard import uses_operator
from nonlin.ops.linear import slabs
from nonlin.ops.linear.block import Projection, shapes_match
from nonlin.ops.linear.layout import is_transposed, weight_gradient


def accepts(*tensors: Tensor | None) -> bool:
    """Whether the operator supports the device and dtype of these tensors."""
    return all(each is None or (each.is_cpu and each.dtype is torch.float32) for each in tensors)


def is_faster(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether `torch.compile` is tracing a projection that this operator computes faster."""
    if not uses_operator(input, weight, bias) or torch.is_autocast_enabled("cpu"):
        return False
    if not (accepts(input, weight, bias) and input.ndim > 1):
        return False
    # Dynamo cannot trace `has_engine`, and the sizes may be symbolic. So the processor and the size
    # are tested separately.
    return (
        shapes_match(input.shape, weight, bias)
        and _processor_has_engine()
        and input.numel() * weight.shape[0] >= engines.LEAST_WORK
    )


@constant_to_compiler
def _processor_has_engine() -> bool:
    return engines.engine_for(*[engines.LEAST_WORK] * 3) is not None


@torch.library.custom_op("nonlin::linear", mutates_args=(), device_types="cpu")
def linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`torch.nn.functional.linear` in float32."""
    if not (input.numel() and weight.numel()):
        return torch.nn.functional.linear(input, weight, bias)
    return slabs.forward(Projection(input, weight, bias))


@linear.register_fake
def _(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return input.new_empty(*input.shape[:-1], weight.shape[0])


def _product(a: Tensor, b: Tensor) -> Tensor:
    """a.T @ b."""
    return linear(a.T, b.T, None)


def _setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    input, weight = ctx.saved_tensors
    input_needs_grad, weight_needs_grad, bias_needs_grad = ctx.needs_input_grad
    rows, grad = input.flatten(0, -2), grad_output.flatten(0, -2)
    grad_weight = None
    if weight_needs_grad:
        grad_weight = weight_gradient(_product, grad, rows, is_transposed(weight))
    grad_input = linear(grad_output, weight.T, None) if input_needs_grad else None
    return grad_input, grad_weight, grad.sum(0) if bias_needs_grad else None


linear.register_autograd(_backward, setup_context=_setup_context)
LINEAR = torch.ops.nonlin.linear.default
