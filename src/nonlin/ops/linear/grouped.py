"""A grouped matrix product: each group of rows has its own matrix, as in a mixture of experts."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from nonlin.kernels.matmul import addmm
from nonlin.ops.guard import direct_apply
from nonlin.ops.linear import slabs
from nonlin.ops.linear.block import are_float32
from nonlin.ops.linear.layout import is_transposed, weight_gradient


def grouped(input: Tensor, matrices: Tensor, ends: list[int]) -> Tensor:
    """`ends` has the row at which each group ends. The last must be `len(input)`."""
    return _record([slice(*pair) for pair in itertools.pairwise([0, *ends])], input, matrices)


def _products(groups: list[slice], input: Tensor, matrices: Tensor) -> Tensor:
    if torch.is_grad_enabled() or not are_float32(input, matrices):
        return torch.cat(
            [input[group] @ each for group, each in zip(groups, matrices, strict=True)]
        )
    result = slabs.empty(len(input), matrices.shape[2])
    for group, matrix in zip(groups, matrices, strict=True):
        addmm(result[group], None, input[group], matrix)
    return result


class NonlinGrouped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, groups: list[slice], input: Tensor, matrices: Tensor) -> Tensor:
        _, input_needs_grad, matrices_need_grad = ctx.needs_input_grad
        ctx.save_for_backward(
            matrices if input_needs_grad else None, input if matrices_need_grad else None
        )
        ctx.groups, ctx.is_transposed = groups, is_transposed(matrices)
        return _products(groups, input, matrices)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        matrices, input = ctx.saved_tensors
        grad_input = None if matrices is None else _products(ctx.groups, grad_output, matrices.mT)
        if input is None:
            return None, grad_input, None
        product = functools.partial(_transposed_products, ctx.groups)
        return None, grad_input, weight_gradient(product, input, grad_output, ctx.is_transposed)


def _transposed_products(groups: list[slice], a: Tensor, b: Tensor) -> Tensor:
    """a.T @ b for each group, which is zero for an empty group."""
    if torch.is_grad_enabled() or not are_float32(a, b):
        return torch.stack([a[group].T @ b[group] for group in groups])
    result = slabs.empty(len(groups), a.shape[1], b.shape[1])
    for group, out in zip(groups, result, strict=True):
        addmm(out, None, a[group].T, b[group])
    return result


_record: Any = direct_apply(NonlinGrouped)
