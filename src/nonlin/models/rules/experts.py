"""Mixtures of experts: gathering tokens, indexing stacked weights, and the grouped product."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from nonlin import internals
from nonlin.kernels.matmul import engines
from nonlin.models import thresholds
from nonlin.models.deferred import Mode, computed
from nonlin.models.meta import TensorSpec
from nonlin.models.rules.projection import REASON
from nonlin.ops import guard, uses_kernel
from nonlin.ops.gather import gather
from nonlin.ops.linear import are_float32
from nonlin.ops.linear.grouped import grouped
from nonlin.ops.recompute import may_be_recomputed


def getitem(mode: Mode, tensor: Tensor, index: Any) -> Tensor | None:
    if not guard.needs_grad([tensor]) or mode.state.is_traced:
        return None
    if type(tensor) is Parameter:
        return _select(mode, tensor, index) if tensor.ndim == 3 else None
    return _gather(mode, tensor, index) if type(index) is Tensor and tensor.ndim == 2 else None


def _gather(mode: Mode, tokens: Tensor, indices: Tensor) -> Tensor | None:
    """`tokens[indices]`, gathered again in backward, so that the expert need not save its copy."""
    if (indices.dtype, indices.ndim, indices.device) != (torch.int64, 1, tokens.device):
        return None
    if tokens.numel() < thresholds.on(tokens.is_cpu, thresholds.DEFERRED):
        return None
    if not uses_kernel(tokens := computed(tokens)) or not may_be_recomputed(tokens):
        return None
    with mode.recomputing([tokens]):
        return gather(tokens, indices)


def _select(mode: Mode, stack: Tensor, index: Any) -> Tensor | None:
    """`stack[index]`, from one `unbind` that all indices share.

    With plain indexing, torch pads each expert's gradient with zeros to the size of the whole
    stack, and adds those up.
    """
    is_number = type(index) is Tensor and index.is_cpu and index.shape == ()
    index = int(index) if is_number and index.dtype is torch.int64 else index
    if (
        type(index) is not int
        or stack.numel() < thresholds.STACK
        or not guard.is_plain_weight(stack)
    ):
        return None
    key = id(stack), guard.version(stack), stack.untyped_storage(), TensorSpec.of(stack)
    if key not in mode.unbound:
        mode.unbound[key] = dict(enumerate(stack.unbind()))
    if (part := mode.unbound[key].get(index)) is None:
        return None
    # Return a fresh view. Unlike an output of `unbind`, it gets no gradient if it is unused, and it
    # stays usable after a write to the stack.
    internals.set_creation_meta(view := part.view_as(part), internals.ORDINARY_VIEW)
    return view


def grouped_mm(
    mode: Mode,
    input: Tensor,
    mat2: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor | None:
    if type(offs) is not Tensor or (input.ndim, mat2.ndim) != (2, 3) or bias is not None:
        return None
    if (offs.dtype, offs.shape, out_dtype) != (torch.int32, mat2.shape[:1], None):
        return None
    input, mat2 = computed(input), computed(mat2)
    if not (are_float32(input, mat2) and len(mat2) and input.shape[1] == mat2.shape[1]):
        return None
    if engines.engine_for(len(input) // len(mat2), *mat2.shape[1:]) is None:
        return None
    ends = offs.tolist()
    if [0, *ends] != sorted([0, *ends]) or ends[-1] != len(input):
        return None
    mode.report_kernel([], "grouped_mm", REASON)
    with mode.recomputing([input]):
        return grouped(input, mat2, ends)
