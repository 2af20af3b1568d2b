"""A pointwise call that writes its result into its first value."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from nonlin.internals import bump_version
from nonlin.kernels.launcher import kernel_into
from nonlin.kernels.operands import Numbers, Tensors, joined, split
from nonlin.kernels.outputs import dense_strides
from nonlin.kernels.promotion import result_dtype
from nonlin.ops.calls import Call, Nonlin
from nonlin.ops.dispatch_cache import run_prepared
from nonlin.ops.guard import direct_apply, is_surely_writable, needs_grad, version


def through_a_copy(function: Callable[..., Tensor], values: Sequence[Any]) -> Tensor:
    """Emulate an in-place call: run `function` on clones, and copy the result into the first."""
    # Backward may need any of the values, and the others may be views of the first.
    copies = [each.clone() if isinstance(each, Tensor) else each for each in values[1:]]
    # If the write is not allowed, copy_ raises torch's own error before it changes anything.
    return values[0].copy_(function(values[0].clone(), *copies))


class InPlace(Call):
    def _prepare(self, values: Sequence[Any]) -> None:
        x = values[0]
        keeps_dtype = result_dtype(split(values)[0]) == x.dtype
        self.can_recompute = keeps_dtype and x.stride() == dense_strides(x)
        self.kernel = kernel_into(self.operation.formula, values, [x])

    def apply(self, tensors: Tensors, numbers: Numbers) -> Tensor:
        x = tensors[0]
        if not is_surely_writable(x) or (len(tensors) > 1 and not _is_independent(x, tensors[1:])):
            return through_a_copy(self._out_of_place, joined(self.is_number, tensors, numbers))
        if self.any_requires_grad and is_grad_enabled():
            pre_activation = x.clone() if self.saves == "input" else x
            return _record((self, numbers, pre_activation), *tensors)
        self.kernel((*tensors, x), numbers)
        bump_version((x,))
        return x

    def _out_of_place(self, *values: Any) -> Tensor:
        return run_prepared(Call.prepare(self.operation, values))


def _is_independent(x: Tensor, others: Tensors) -> bool:
    """Whether no other tensor shares x's storage, or requires grad while x does not."""
    storages = [other.untyped_storage() for other in others]
    return x.untyped_storage() not in storages and (x.requires_grad or not needs_grad(others))


class NonlinInPlace(torch.autograd.Function):
    """`recorded` also holds a clone of the first tensor, whose history double backward needs."""

    @staticmethod
    def forward(ctx: Any, recorded: tuple[InPlace, Numbers, Tensor], *tensors: Tensor) -> Tensor:
        call, numbers, pre_activation = recorded
        x = tensors[0]
        call.kernel((*tensors, x), numbers)
        ctx.mark_dirty(x)
        ctx.recorded = call, numbers
        if call.can_recompute:
            ctx.output_version = version(x) + 1
        call.save(ctx, (pre_activation, *tensors[1:]), x)
        return x

    backward = staticmethod(Nonlin.backward)


_record = direct_apply(NonlinInPlace)
