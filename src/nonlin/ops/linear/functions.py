"""A block's result, and the autograd nodes that it records.

In training each projection has a node, which takes the formula before it along. So backward keeps
the formula's inputs, and not its result.
"""

from typing import Any

import torch
from torch import Tensor

from nonlin.kernels.operands import joined, split
from nonlin.ops import noise
from nonlin.ops.elementwise import Pointwise, pointwise
from nonlin.ops.guard import direct_apply, records
from nonlin.ops.linear import slabs
from nonlin.ops.linear.block import Applied, Projection, are_float32, tensors_of


def evaluate(block: Any) -> Any:
    """The caller has found that it `can_project`, and that each formula `fits_epilogue`."""
    if type(block) not in (Projection, Applied):
        return block
    needs_grad = records(tensors_of(block))
    if type(block) is Applied and (needs_grad or Projection not in map(type, block.values)):
        return pointwise(block.formula, *map(evaluate, block.values))
    if not needs_grad:
        return slabs.forward(block)
    input, weight, bias = block
    if type(input) is Applied:
        formula, values = input.formula, [*map(evaluate, input.values)]
        if records(values):
            tensors, numbers = split(values)
            work = formula, [type(each) is float for each in values], numbers
            return _record_block(work, weight.T, bias, *tensors)
        input = pointwise(formula, *values)
    return _record_linear(weight.T, bias, input)


class NonlinLinear(torch.autograd.Function):
    """It gets the weight's transpose and saves that, as torch's product does.

    So if a hook sends one of a checkpoint's two runs to torch, no square weight is misread.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor | None, input: Tensor) -> Tensor:
        of_weight, _, of_input = ctx.needs_input_grad
        ctx.save_for_backward(input if of_weight else None, weight if of_input else None)
        ctx.is_transposed = weight.stride(1) != 1
        ctx.set_materialize_grads(False)
        return slabs.forward(Projection(input, weight.T, bias))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_output is None:
            return None, None, None
        input, weight = ctx.saved_tensors
        is_plain = not torch.is_grad_enabled() and are_float32(grad_output, input, weight)
        grad, grad_weight, grad_input = _as_matrix(grad_output), None, None
        if weight is not None and is_plain:
            grad_input = slabs.forward(Projection(grad_output, weight))
        elif weight is not None:
            grad_input = grad_output @ weight.T
        if input is not None and is_plain:
            grad_weight = _like_weight(input.shape[-1], grad.shape[1], ctx.is_transposed)
            slabs.add_product(grad_weight, _as_matrix(input).T, grad)
        elif input is not None:
            grad_weight = _as_matrix(input).T @ grad
        return grad_weight, grad.sum(0) if ctx.needs_input_grad[1] else None, grad_input


class NonlinBlock(torch.autograd.Function):
    """The projection of a formula, of which some value needs a gradient."""

    @staticmethod
    def forward(
        ctx: Any, work: Any, weight: Tensor, bias: Tensor | None, *tensors: Tensor
    ) -> Tensor:
        formula, is_number, numbers = ctx.block = work
        ctx.save_for_backward(*tensors, weight)
        ctx.set_materialize_grads(False)
        hidden = Applied(formula, tuple(joined(is_number, tensors, numbers)))
        return slabs.forward(Projection(hidden, weight.T, bias))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_output is None:
            return (None,) * len(ctx.needs_input_grad)
        (formula, is_number, numbers), (*tensors, weight) = ctx.block, ctx.saved_tensors
        _, of_weight, of_bias, *of_tensors = ctx.needs_input_grad
        block = Projection(Applied(formula, tuple(joined(is_number, tensors, numbers))), weight.T)
        needs_grad = joined(is_number, of_tensors, [False] * len(numbers))
        grad, grad_weight = _as_matrix(grad_output), None
        if torch.is_grad_enabled() or not are_float32(grad_output, weight, *tensors):
            grad_weight, grads = _in_torch(block, grad_output, needs_grad, of_weight)
        else:
            if of_weight:
                grad_weight = _like_weight(weight.shape[0], weight.shape[1], weight.stride(1) != 1)
            grads = slabs.backward(
                block, grad.contiguous(), needs_grad, None if grad_weight is None else grad_weight.T
            )
        found = iter(grads)
        spread = [next(found) if each else None for each in of_tensors]
        return None, grad_weight, grad.sum(0) if of_bias else None, *spread


_record_linear, _record_block = map(direct_apply, (NonlinLinear, NonlinBlock))


def _in_torch(
    block: Any, grad_output: Tensor, needs_grad: list[bool], of_weight: bool
) -> tuple[Tensor | None, Any]:
    """Gradients that can be differentiated again, or traced."""
    (formula, values), weight = block.input, block.weight
    if formula.noise is not None:
        formula, values = noise.as_input(formula, values, values[0])
        needs_grad = [*needs_grad, False]
    grads = Pointwise(formula).gradients_in_torch(values, tuple(needs_grad), grad_output @ weight)
    if not of_weight:
        return None, grads
    return _as_matrix(pointwise(formula, *values)).T @ _as_matrix(grad_output), grads


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _like_weight(rows: int, columns: int, is_transposed: bool) -> Tensor:
    """With any other strides than the weight's, autograd would copy its gradient."""
    return slabs.empty(columns, rows).T if is_transposed else slabs.empty(rows, columns)
