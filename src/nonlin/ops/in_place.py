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
from nonlin.ops.dispatch_cache import finished
from nonlin.ops.guard import direct_apply, is_surely_writable, needs_grad, version


def through_a_copy(function: Callable[..., Tensor], values: Sequence[Any]) -> Tensor:
    # Backward may need any of the values, and the others may be views of the first.
    copies = [each.clone() if isinstance(each, Tensor) else each for each in values[1:]]
    # copy_ refuses what torch refuses, with torch's message and before it writes.
    return values[0].copy_(function(values[0].clone(), *copies))


class InPlace(Call):
    def _prepare(self, values: Sequence[Any]) -> None:
        x = values[0]
        keeps_dtype = result_dtype(split(values)[0]) == x.dtype
        self.can_repeat = keeps_dtype and x.stride() == dense_strides(x)
        self.kernel = kernel_into(self.operation.formula, values, [x])

    def apply(self, tensors: Tensors, numbers: Numbers) -> Tensor:
        x = tensors[0]
        if not is_surely_writable(x) or (len(tensors) > 1 and not _leave_alone(x, tensors[1:])):
            return through_a_copy(self._elsewhere, joined(self.is_number, tensors, numbers))
        if self.has_gradients and is_grad_enabled():
            before = x.clone() if self.reads == "input" else x
            return _record((self, numbers, before), *tensors)
        self.kernel((*tensors, x), numbers)
        bump_version((x,))
        return x

    def _elsewhere(self, *values: Any) -> Tensor:
        return finished(Call.ready(self.operation, values))


def _leave_alone(x: Tensor, others: Tensors) -> bool:
    """Whether writing x changes none of the others, and they add no history that x lacks."""
    storages = [other.untyped_storage() for other in others]
    return x.untyped_storage() not in storages and (x.requires_grad or not needs_grad(others))


class NonlinInPlace(torch.autograd.Function):
    """Gets a copy of the first tensor too, whose own history serves a second derivative."""

    @staticmethod
    def forward(ctx: Any, work: tuple[InPlace, Numbers, Tensor], *tensors: Tensor) -> Tensor:
        call, numbers, before = work
        x = tensors[0]
        call.kernel((*tensors, x), numbers)
        ctx.mark_dirty(x)
        ctx.work = call, numbers
        if call.can_repeat:
            ctx.version_left = version(x) + 1
        call.save(ctx, (before, *tensors[1:]), x)
        return x

    backward = staticmethod(Nonlin.backward)


_record = direct_apply(NonlinInPlace)
