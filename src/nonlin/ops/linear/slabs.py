"""Forward and backward of a block, one slab of its hidden tensor at a time.

A slab is a range of tokens by a range of units, small enough to stay in the cache. All leading
dimensions are flattened into tokens. A formula runs as the epilogue of the product before it.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from nonlin.formula import Formula
from nonlin.kernels.cpu import allocator
from nonlin.kernels.launcher import launch_into
from nonlin.kernels.matmul import RUN, Epilogue, addmm, even_parts
from nonlin.ops import noise
from nonlin.ops.linear.block import Applied, Projection
from nonlin.ops.linear.layout import is_transposed

# A slab has about this many tokens and elements, or more elements if there are many threads.
_TOKENS, _ELEMENTS, _ELEMENTS_PER_THREAD = 6 * RUN, 2**20, 2**18
_ALL = slice(None)


def empty(*shape: int) -> Tensor:
    return _allocator(shape)()


@functools.lru_cache(maxsize=512)
def _allocator(shape: tuple[int, ...]) -> Callable[[], Tensor]:
    strides = tuple(math.prod(shape[index + 1 :]) for index in range(len(shape)))
    return allocator(shape, strides, torch.float32, torch.device("cpu"))


def forward(block: Projection | Applied) -> Tensor:
    result = empty(*block.shape)
    out, block = result.view(-1, result.shape[-1]), _flattened(block, block.shape)
    if type(block) is Projection:
        _project(out, block, _ALL, _ALL)
    else:
        _apply(out, block, _ALL, _ALL)
    return result


def backward(
    block: Applied,
    matrix: Tensor,
    grad_output: Tensor,
    needs_input_grad: Sequence[bool],
    grad_matrix: Tensor | None,
) -> list[Tensor]:
    """The gradients of block @ matrix for the values that need one. It also fills `grad_matrix`.

    The derivative is the epilogue of the product that gives the hidden tensor's gradient. The same
    pass recomputes the hidden tensor, for the matrix's gradient.
    """
    formula = _backward_formula(block.formula, tuple(needs_input_grad), grad_matrix is not None)
    formula, values = _flattened(Applied(formula, block.values), block.shape, trailing=1)
    results = [empty(*block.shape) for _ in range(sum(needs_input_grad))]
    grads = [each.view(-1, block.shape[-1]) for each in results]
    for rows, units in _slabs(*grads[0].shape):
        outputs = [each[rows, units] for each in grads]
        if grad_matrix is not None:
            outputs.append(empty(*outputs[0].shape))
        parts, hidden = [_slice(each, rows, units) for each in values], outputs[-1]
        epilogue = Epilogue(formula, [*parts, hidden], outputs)
        addmm(hidden, None, grad_output[rows], matrix[units].T, epilogue)
        if grad_matrix is not None:
            add_product(grad_matrix[units], hidden.T, grad_output[rows], rows.start > 0)
    return results


def add_product(out: Tensor, a: Tensor, b: Tensor, accumulates: bool = False) -> None:
    """out = a @ b, or out += a @ b if `accumulates`. `out` may be stored by columns."""
    if is_transposed(out):
        out, a, b = out.T, b.T, a.T
    addmm(out, out if accumulates else None, a, b)


def _project(
    out: Tensor, block: Projection, rows: slice, columns: slice, then: Applied | None = None
) -> None:
    """Write these rows and columns of the projection to `out`.

    `then` is a formula to apply to them. Among its values, `out` stands for the projection.
    """
    input, weight, bias = block
    if columns is not _ALL:
        weight, bias = weight[columns], None if bias is None else bias[columns]
    if isinstance(input, Tensor):
        input = input if rows is _ALL else input[rows]
        addmm(out, bias, input, weight.T, then and Epilogue(*then, [out]))
        return
    assert rows is _ALL, "Only a block's last projection takes a formula."
    for tokens, units in _slabs(*input.shape):
        total, factor = out[tokens], weight[:, units].T
        hidden = empty(len(total), len(factor))
        _apply(hidden, input, tokens, units)
        epilogue = None
        if then is not None and units.stop >= input.shape[1]:
            values = [total if each is out else _slice(each, tokens, _ALL) for each in then.values]
            epilogue = Epilogue(then.formula, values, [total])
        addmm(total, total if units.start else bias, hidden, factor, epilogue)


def _apply(out: Tensor, block: Applied, rows: slice, units: slice) -> None:
    """Write these rows and units of the formula to `out`, as its last projection's epilogue."""
    projections, values = _projections(block), []
    for each in block.values:
        if type(each) is not Projection:
            values.append(_slice(each, rows, units))
        elif each is projections[-1]:
            values.append(out)
        else:
            values.append(empty(*out.shape))
            _project(values[-1], each, rows, units)
    if projections:
        _project(out, projections[-1], rows, units, Applied(block.formula, tuple(values)))
    else:
        launch_into(block.formula, values, [out])


def _projections(block: Applied) -> list[Projection]:
    return [each for each in block.values if type(each) is Projection]


def _slabs(tokens: int, units: int) -> Iterator[tuple[slice, slice]]:
    elements = max(_ELEMENTS, _ELEMENTS_PER_THREAD * torch.get_num_threads())
    height = even_parts(tokens, max(_TOKENS, elements // min(units, _TOKENS)), RUN)
    width = even_parts(units, max(RUN, elements // min(height, tokens)), RUN)
    for top in range(0, tokens, height):
        for left in range(0, units, width):
            yield slice(top, top + height), slice(left, left + width)


def _slice(value: Any, rows: slice, units: slice) -> Any:
    if type(value) is float or rows is units:
        return value
    height, width = value.shape
    return value[rows if height > 1 else _ALL, units if width > 1 else _ALL]


def _flattened(block: Any, shape: tuple[int, ...], trailing: int = 0) -> Any:
    """The block with 2-D tensors. Its formula has `trailing` more variables than values."""
    if type(block) is Projection:
        return block._replace(input=_flattened(block.input, block.input.shape))
    if type(block) is not Applied:
        return block if type(block) is float else block.reshape(-1, block.shape[-1:].numel())
    formula, values = block.formula, [_flattened(each, shape) for each in block.values]
    if formula.noise is not None:
        formula, offsets = noise.with_offsets(formula, shape, trailing)
        values += offsets
    return Applied(formula, tuple(values))


def _backward_formula(
    formula: Formula, needs_input_grad: tuple[bool, ...], with_value: bool
) -> Formula:
    if (key := (_backward_formula, needs_input_grad, with_value)) not in formula.cache:
        gradient = formula.gradient(needs_input_grad)
        outputs = [*gradient.outputs, *formula.outputs * with_value]
        formula.cache[key] = Formula(gradient.variables, outputs)
    return formula.cache[key]
