"""Evaluating a block, and its autograd Functions.

In training each projection gets one node, which includes the formula before it. So the formula's
inputs are saved for backward, and its result is not.
"""

from typing import Any

import torch
from torch import Tensor

from nonlin.kernels.operands import joined, split
from nonlin.ops import noise
from nonlin.ops.elementwise import Pointwise, pointwise
from nonlin.ops.guard import direct_apply, needs_grad
from nonlin.ops.linear import slabs
from nonlin.ops.linear.block import Applied, Projection, are_float32, tensors_of
from nonlin.ops.linear.layout import is_transposed, weight_gradient


def evaluate(block: Any) -> Any:
    """Compute a block. The caller must have checked `can_project` and `fits_epilogue`."""
    if type(block) not in (Projection, Applied):
        return block
    requires_grad = needs_grad(tensors_of(block))
    if type(block) is Applied and (requires_grad or Projection not in map(type, block.values)):
        return pointwise(block.formula, *map(evaluate, block.values))
    if not requires_grad:
        return slabs.forward(block)
    input, weight, bias = block
    if type(input) is Applied:
        formula, values = input.formula, [*map(evaluate, input.values)]
        if needs_grad(values):
            tensors, numbers = split(values)
            non_tensors = formula, [type(each) is float for each in values], numbers
            return _record_block(non_tensors, weight.T, bias, *tensors)
        input = pointwise(formula, *values)
    return _record_linear(weight.T, bias, input)


class NonlinLinear(torch.autograd.Function):
    """input @ matrix + bias, where the matrix is the weight's transpose.

    torch's linear saves the transpose too. So if a hook makes a checkpoint's forward or
    recomputation use torch's, a square weight is still read the right way round.
    """

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, bias: Tensor | None, input: Tensor) -> Tensor:
        matrix_needs_grad, _, input_needs_grad = ctx.needs_input_grad
        ctx.save_for_backward(
            input if matrix_needs_grad else None, matrix if input_needs_grad else None
        )
        ctx.is_transposed = is_transposed(matrix)
        ctx.set_materialize_grads(False)
        return slabs.forward(Projection(input, matrix.T, bias))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_output is None:
            return None, None, None
        input, matrix = ctx.saved_tensors
        uses_kernel = not torch.is_grad_enabled() and are_float32(grad_output, input, matrix)
        grad, grad_matrix, grad_input = _as_rows(grad_output), None, None
        if matrix is not None and uses_kernel:
            grad_input = slabs.forward(Projection(grad_output, matrix))
        elif matrix is not None:
            grad_input = grad_output @ matrix.T
        if input is not None and uses_kernel:
            grad_matrix = weight_gradient(_product, _as_rows(input), grad, ctx.is_transposed)
        elif input is not None:
            grad_matrix = _as_rows(input).T @ grad
        return grad_matrix, grad.sum(0) if ctx.needs_input_grad[1] else None, grad_input


class NonlinBlock(torch.autograd.Function):
    """formula(values) @ matrix + bias, where at least one of the values needs a gradient."""

    @staticmethod
    def forward(
        ctx: Any, non_tensors: Any, matrix: Tensor, bias: Tensor | None, *tensors: Tensor
    ) -> Tensor:
        formula, is_number, numbers = ctx.block = non_tensors
        ctx.save_for_backward(*tensors, matrix)
        ctx.set_materialize_grads(False)
        hidden = Applied(formula, tuple(joined(is_number, tensors, numbers)))
        return slabs.forward(Projection(hidden, matrix.T, bias))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_output is None:
            return (None,) * len(ctx.needs_input_grad)
        (formula, is_number, numbers), (*tensors, matrix) = ctx.block, ctx.saved_tensors
        _, matrix_needs_grad, bias_needs_grad, *tensors_need_grad = ctx.needs_input_grad
        hidden = Applied(formula, tuple(joined(is_number, tensors, numbers)))
        needs_input_grad = joined(is_number, tensors_need_grad, [False] * len(numbers))
        grad = _as_rows(grad_output)
        if torch.is_grad_enabled() or not are_float32(grad_output, matrix, *tensors):
            hidden, needs_input_grad = _with_noise_drawn(hidden, needs_input_grad)
            operation, grad_hidden = Pointwise(hidden.formula), grad_output @ matrix.T
            grads = operation.gradients_in_torch(
                hidden.values, tuple(needs_input_grad), grad_hidden
            )
            recomputed = pointwise(hidden.formula, *hidden.values) if matrix_needs_grad else None
            grad_matrix = None if recomputed is None else _as_rows(recomputed).T @ grad
        else:
            grad_matrix = _empty_like(matrix) if matrix_needs_grad else None
            grads = slabs.backward(hidden, matrix, grad.contiguous(), needs_input_grad, grad_matrix)
        found = iter(grads)
        grad_tensors = [next(found) if each else None for each in tensors_need_grad]
        return None, grad_matrix, grad.sum(0) if bias_needs_grad else None, *grad_tensors


_record_linear, _record_block = map(direct_apply, (NonlinLinear, NonlinBlock))


def _with_noise_drawn(hidden: Applied, needs_input_grad: list[bool]) -> tuple[Applied, list[bool]]:
    """Pass dropout's random numbers as an input, since the fallback cannot draw them."""
    if hidden.formula.noise is None:
        return hidden, needs_input_grad
    formula, values = noise.as_input(hidden.formula, hidden.values, hidden.values[0])
    return Applied(formula, tuple(values)), [*needs_input_grad, False]


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _product(a: Tensor, b: Tensor) -> Tensor:
    """a.T @ b."""
    slabs.add_product(result := slabs.empty(a.shape[1], b.shape[1]), a.T, b)
    return result


def _empty_like(matrix: Tensor) -> Tensor:
    rows, columns = matrix.shape
    return slabs.empty(columns, rows).T if is_transposed(matrix) else slabs.empty(rows, columns)
