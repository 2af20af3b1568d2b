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
from nonlin.ops.guard import direct_apply, needs_grad
from nonlin.ops.linear import slabs
from nonlin.ops.linear.block import Applied, Projection, are_float32, tensors_of


def evaluate(block: Any) -> Any:
    """The caller has found that it `can_project`, and that each formula `fits_epilogue`."""
    if type(block) not in (Projection, Applied):
        return block
    is_tracked = needs_grad(tensors_of(block))
    if type(block) is Applied and (is_tracked or Projection not in map(type, block.values)):
        return pointwise(block.formula, *map(evaluate, block.values))
    if not is_tracked:
        return slabs.forward(block)
    input, weight, bias = block
    if type(input) is Applied:
        formula, values = input.formula, [*map(evaluate, input.values)]
        if needs_grad(values):
            tensors, numbers = split(values)
            work = formula, [type(each) is float for each in values], numbers
            return _record_block(work, weight.T, bias, *tensors)
        input = pointwise(formula, *values)
    return _record_linear(weight.T, bias, input)


class NonlinLinear(torch.autograd.Function):
    """input @ matrix + bias, where the matrix is the weight's transpose.

    torch's product saves that too. So if a hook sends one of a checkpoint's two runs to torch, no
    square weight is misread.
    """

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, bias: Tensor | None, input: Tensor) -> Tensor:
        of_matrix, _, of_input = ctx.needs_input_grad
        ctx.save_for_backward(input if of_matrix else None, matrix if of_input else None)
        ctx.layout = _layout(matrix)
        ctx.set_materialize_grads(False)
        return slabs.forward(Projection(input, matrix.T, bias))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_output is None:
            return None, None, None
        input, matrix = ctx.saved_tensors
        is_plain = not torch.is_grad_enabled() and are_float32(grad_output, input, matrix)
        grad, grad_matrix, grad_input = _as_rows(grad_output), None, None
        if matrix is not None and is_plain:
            grad_input = slabs.forward(Projection(grad_output, matrix))
        elif matrix is not None:
            grad_input = grad_output @ matrix.T
        if input is not None and is_plain:
            grad_matrix = _empty(*ctx.layout)
            slabs.add_product(grad_matrix, _as_rows(input).T, grad)
        elif input is not None:
            grad_matrix = _as_rows(input).T @ grad
        return grad_matrix, grad.sum(0) if ctx.needs_input_grad[1] else None, grad_input


class NonlinBlock(torch.autograd.Function):
    """The same for the result of a formula, of which some value needs a gradient."""

    @staticmethod
    def forward(
        ctx: Any, work: Any, matrix: Tensor, bias: Tensor | None, *tensors: Tensor
    ) -> Tensor:
        formula, is_number, numbers = ctx.block = work
        ctx.save_for_backward(*tensors, matrix)
        ctx.set_materialize_grads(False)
        hidden = Applied(formula, tuple(joined(is_number, tensors, numbers)))
        return slabs.forward(Projection(hidden, matrix.T, bias))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_output is None:
            return (None,) * len(ctx.needs_input_grad)
        (formula, is_number, numbers), (*tensors, matrix) = ctx.block, ctx.saved_tensors
        _, of_matrix, of_bias, *of_tensors = ctx.needs_input_grad
        hidden = Applied(formula, tuple(joined(is_number, tensors, numbers)))
        needs_grad = joined(is_number, of_tensors, [False] * len(numbers))
        grad = _as_rows(grad_output)
        if torch.is_grad_enabled() or not are_float32(grad_output, matrix, *tensors):
            hidden, needs_grad = _with_noise_drawn(hidden, needs_grad)
            operation, grad_hidden = Pointwise(hidden.formula), grad_output @ matrix.T
            grads = operation.gradients_in_torch(hidden.values, tuple(needs_grad), grad_hidden)
            again = pointwise(hidden.formula, *hidden.values) if of_matrix else None
            grad_matrix = None if again is None else _as_rows(again).T @ grad
        else:
            grad_matrix = _empty(*_layout(matrix)) if of_matrix else None
            grads = slabs.backward(hidden, matrix, grad.contiguous(), needs_grad, grad_matrix)
        found = iter(grads)
        spread = [next(found) if each else None for each in of_tensors]
        return None, grad_matrix, grad.sum(0) if of_bias else None, *spread


_record_linear, _record_block = map(direct_apply, (NonlinLinear, NonlinBlock))


def _with_noise_drawn(hidden: Applied, needs_grad: list[bool]) -> tuple[Applied, list[bool]]:
    """The fallback cannot draw dropout's numbers itself."""
    if hidden.formula.noise is None:
        return hidden, needs_grad
    formula, values = noise.as_input(hidden.formula, hidden.values, hidden.values[0])
    return Applied(formula, tuple(values)), [*needs_grad, False]


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _layout(matrix: Tensor) -> tuple[int, int, bool]:
    """With any other strides than the weight's, autograd would copy its gradient."""
    return matrix.shape[0], matrix.shape[1], matrix.stride(1) != 1


def _empty(rows: int, columns: int, is_transposed: bool) -> Tensor:
    return slabs.empty(columns, rows).T if is_transposed else slabs.empty(rows, columns)
