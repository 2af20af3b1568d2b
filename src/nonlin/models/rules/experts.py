"""A mixture of experts: their tokens and stacked weights, in a loop or in one grouped product."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from nonlin import internals
from nonlin.kernels.matmul import engines
from nonlin.models import thresholds
from nonlin.models.deferred import computed
from nonlin.models.meta import Kind
from nonlin.models.rules.projection import REASON
from nonlin.ops import guard, uses_kernel
from nonlin.ops.gather import gather
from nonlin.ops.linear import are_float32
from nonlin.ops.linear.grouped import grouped
from nonlin.ops.recompute import may_be_recomputed


def getitem(mode: Any, tensor: Tensor, index: Any) -> Tensor | None:
    if not guard.needs_grad([tensor]) or mode.state.is_traced:
        return None
    if type(tensor) is Parameter:
        return _select(mode, tensor, index) if tensor.ndim == 3 else None
    return _gather(mode, tensor, index) if type(index) is Tensor and tensor.ndim == 2 else None


def _gather(mode: Any, tokens: Tensor, indices: Tensor) -> Tensor | None:
    """Each expert saves a copy of its tokens, which can be picked again from the norm's result."""
    if (indices.dtype, indices.ndim, indices.device) != (torch.int64, 1, tokens.device):
        return None
    if tokens.numel() < thresholds.on(tokens.is_cpu, thresholds.DEFERRED):
        return None
    if not uses_kernel(tokens := computed(tokens)) or not may_be_recomputed(tokens):
        return None
    with mode.saving([tokens]):
        return gather(tokens, indices)


def _select(mode: Any, stack: Tensor, index: Any) -> Tensor | None:
    """`stack[index]`, from one `unbind` for all indices.

    torch would pad each expert's gradient with zeros to the whole stack, and add those up.
    """
    is_number = type(index) is Tensor and index.is_cpu and index.shape == ()
    index = int(index) if is_number and index.dtype is torch.int64 else index
    if (
        type(index) is not int
        or stack.numel() < thresholds.STACK
        or not guard.is_plain_weight(stack)
    ):
        return None
    key = id(stack), guard.version(stack), stack.untyped_storage(), Kind.of(stack)
    if key not in mode.unbound:
        mode.unbound[key] = dict(enumerate(stack.unbind()))
    if (part := mode.unbound[key].get(index)) is None:
        return None
    # Unlike a result of `unbind`, a view of its own gets no gradient if it is not used, and may
    # outlive a write to the stack.
    internals.set_creation_meta(view := part.view_as(part), internals.ORDINARY_VIEW)
    return view


def grouped_mm(
    mode: Any,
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
    mode.note([], lambda: "grouped_mm", REASON)
    with mode.saving([input]):
        return grouped(input, mat2, ends)
