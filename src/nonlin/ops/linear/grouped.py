"""Each run of rows times a matrix of its own, as the experts of a mixture project their tokens."""

import itertools
from typing import Any

import torch
from torch import Tensor

from nonlin.kernels.matmul import addmm
from nonlin.ops.guard import direct_apply
from nonlin.ops.linear import slabs
from nonlin.ops.linear.block import are_float32


def grouped(input: Tensor, matrices: Tensor, ends: list[int]) -> Tensor:
    """The runs end at these rows, and the last at the input's end."""
    return _record([slice(*pair) for pair in itertools.pairwise([0, *ends])], input, matrices)


def _products(runs: list[slice], input: Tensor, matrices: Tensor) -> Tensor:
    if torch.is_grad_enabled() or not are_float32(input, matrices):
        return torch.cat([input[run] @ each for run, each in zip(runs, matrices, strict=True)])
    result = slabs.empty(len(input), matrices.shape[2])
    for run, matrix in zip(runs, matrices, strict=True):
        addmm(result[run], None, input[run], matrix)
    return result


class NonlinGrouped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, runs: list[slice], input: Tensor, matrices: Tensor) -> Tensor:
        _, of_input, of_matrices = ctx.needs_input_grad
        ctx.save_for_backward(matrices if of_input else None, input if of_matrices else None)
        ctx.runs, ctx.is_transposed = runs, matrices.stride(2) != 1
        return _products(runs, input, matrices)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        matrices, input = ctx.saved_tensors
        grad_input = None if matrices is None else _products(ctx.runs, grad_output, matrices.mT)
        if input is None:
            return None, grad_input, None
        if ctx.is_transposed:  # With any other strides than the weight's, autograd would copy it.
            return None, grad_input, _sums_of_runs(ctx.runs, grad_output, input).mT
        return None, grad_input, _sums_of_runs(ctx.runs, input, grad_output)


def _sums_of_runs(runs: list[slice], a: Tensor, b: Tensor) -> Tensor:
    """a.T @ b for each run. That of an empty run is zero."""
    if torch.is_grad_enabled() or not are_float32(a, b):
        return torch.stack([a[run].T @ b[run] for run in runs])
    result = slabs.empty(len(runs), a.shape[1], b.shape[1])
    for run, out in zip(runs, result, strict=True):
        addmm(out, None, a[run].T, b[run])
    return result


_record: Any = direct_apply(NonlinGrouped)
