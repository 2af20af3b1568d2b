"""nonlin's product as a custom operator, which `torch.compile` can put in a graph."""

from typing import Any

import torch
from torch import Tensor

from nonlin.kernels.matmul import engines
from nonlin.kernels.plain import constant_to_compiler
from nonlin.ops.guard import uses_operator
from nonlin.ops.linear import slabs
from nonlin.ops.linear.block import Projection


def gains(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether `torch.compile` is tracing a projection that is better left to this operator."""
    if not uses_operator(input, weight, bias) or torch.is_autocast_enabled("cpu"):
        return False
    return (
        all(each is None or each.dtype is torch.float32 for each in (input, weight, bias))
        and (input.is_cpu and input.ndim > 1 and weight.shape[1:] == input.shape[-1:])
        and (bias is None or bias.shape == weight.shape[:1])
        and _has_engine()
        and input.numel() * weight.shape[0] >= engines.LEAST_WORK
    )


@constant_to_compiler
def _has_engine() -> bool:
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


def _setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    (input, weight), (of_input, of_weight, of_bias) = ctx.saved_tensors, ctx.needs_input_grad
    rows, grad = input.flatten(0, -2), grad_output.flatten(0, -2)
    grad_weight = None
    if of_weight:  # With any other strides than the weight's, autograd would copy it.
        is_transposed = weight.stride(1) != 1
        grad_weight = (
            linear(rows.T, grad.T, None).T if is_transposed else linear(grad.T, rows.T, None)
        )
    grad_input = linear(grad_output, weight.T, None) if of_input else None
    return grad_input, grad_weight, grad.sum(0) if of_bias else None


linear.register_autograd(_backward, setup_context=_setup_context)
LINEAR = torch.ops.nonlin.linear.default
