"""An operation made ready for values of one kind, and the autograd node that it records.

Whatever follows from dtypes, shapes and strides is decided once, so that little is left to do
around a kernel in either pass.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, is_grad_enabled

from nonlin.formula import Formula
from nonlin.kernels.launcher import Plan, cached
from nonlin.kernels.operands import Numbers, Tensors, joined, kinds_of, split
from nonlin.ops.dispatch_cache import PreparedCall
from nonlin.ops.guard import direct_apply, is_traced, tensor_guard, uses_kernel

# What backward needs in the place of the first value. It always gets the others.
type Reads = Literal["input", "output", "nothing"]
type Gradients = Sequence[Tensor | None]


class Operation(Protocol):
    """A differentiable function of tensors and floats. Equal operations share their calls."""

    @property
    def formula(self) -> Formula:
        """The formula of its result, with which its calls are kept."""

    def reads(self, values: Sequence[Any]) -> Reads: ...

    def plan(self, values: Sequence[Any]) -> Plan: ...

    def gradient_plan(
        self, values: Sequence[Any], needs_input_grad: tuple[bool, ...], grad_output: Tensor
    ) -> Plan:
        """For the values that need one. `grad_output` is the plan's last tensor."""

    def gradients_in_torch(
        self, values: Sequence[Any], needs_input_grad: tuple[bool, ...], grad_output: Tensor
    ) -> Gradients:
        """For the values that need one, and differentiable again."""


class Call:
    """`is_number` and `needs_input_grad` have an entry for each of the operation's values."""

    def __init__(self, operation: Operation, values: Sequence[Any]) -> None:
        self.operation = operation
        self.reads = operation.reads(values)
        self.is_number = [type(value) is float for value in values]
        self.needs_input_grad = tuple(getattr(value, "requires_grad", False) for value in values)
        self.has_gradients = any(self.needs_input_grad)
        # Whether the operation's plan gives the result again, with the same dtype and strides.
        self.can_repeat = True
        self._latest_backward: tuple[Callable[[Tensors], bool], Plan] | None = None
        self._prepare(values)

    @classmethod
    def ready(cls, operation: Operation, values: Sequence[Any]) -> PreparedCall:
        """The call on these values, which the caller has found that a kernel may touch."""
        key = cls, operation, kinds_of(values)
        call = cached(operation.formula, key, lambda: cls(operation, values))
        return PreparedCall(call.apply, *split(values))

    def _prepare(self, values: Sequence[Any]) -> None:
        self.run = self.operation.plan(values)

    def apply(self, tensors: Tensors, numbers: Numbers) -> Tensor:
        if self.has_gradients and is_grad_enabled():
            return _record((self, numbers), *tensors)
        return self.run(tensors, numbers)[0]

    def save(self, node: Any, tensors: Tensors, result: Tensor) -> None:
        node.set_materialize_grads(False)
        if self.reads == "input":
            node.save_for_backward(*tensors)
        elif self.reads == "output":
            node.save_for_backward(result, *tensors[1:])
        else:
            node.save_for_backward(*tensors[1:])

    def values(self, saved: Tensors, numbers: Numbers, stand_in: Tensor | None) -> list[Any]:
        """The values again. If nothing was saved for the first, `stand_in` takes its place."""
        tensors = [stand_in, *saved] if self.reads == "nothing" else saved
        return joined(self.is_number, tensors, numbers)

    def gradients(self, tensors: Tensors, numbers: Numbers) -> Gradients:
        """From the saved tensors and `grad_output`, one for each tensor of the call."""
        is_plain = not (is_traced() or is_grad_enabled())
        if is_plain and (latest := self._latest_backward) and latest[0](tensors):
            return latest[1](tensors, numbers)
        *saved, grad_output = tensors
        values = self.values(saved, numbers, grad_output)
        if not (is_plain and uses_kernel(*tensors)):
            _require_memory(saved)
            return self._spread(
                self.operation.gradients_in_torch(values, self.needs_input_grad, grad_output)
            )
        plan = self._for_backward(
            self.operation.gradient_plan(values, self.needs_input_grad, grad_output)
        )
        self._latest_backward = tensor_guard(tensors), plan
        return plan(tensors, numbers)

    def _for_backward(self, plan: Plan) -> Callable[[Tensors, Numbers], Any]:
        """The plan, from what backward has to what it returns."""
        if self.reads != "nothing" and self.needs_input_grad.count(True) == self.is_number.count(
            False
        ):
            return plan
        has_stand_in = self.reads == "nothing"
        return lambda tensors, numbers: self._spread(
            plan((tensors[-1], *tensors) if has_stand_in else tensors, numbers)
        )

    def _spread(self, gradients: Gradients) -> Gradients:
        found, pairs = iter(gradients), zip(self.needs_input_grad, self.is_number, strict=True)
        return [
            next(found) if needs_input_grad else None
            for needs_input_grad, is_number in pairs
            if not is_number
        ]


class Nonlin(torch.autograd.Function):
    """Its `work` is a call and that call's numbers."""

    @staticmethod
    def forward(ctx: Any, work: tuple[Call, Numbers], *tensors: Tensor) -> Tensor:
        call, numbers = ctx.work = work
        (result,) = call.run(tensors, numbers)
        call.save(ctx, tensors, result)
        return result

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_output is None:  # As in torch, no gradient does not turn into zeros.
            return (None,) * len(ctx.needs_input_grad)
        call, numbers = ctx.work
        return None, *call.gradients((*ctx.saved_tensors, grad_output), numbers)


_record = direct_apply(Nonlin)


def work_of(node: Any) -> tuple[Call, Numbers] | None:
    """The call that recorded an autograd node, and its numbers."""
    work = getattr(node, "work", None)
    return work if isinstance(work, tuple) and isinstance(work[0], Call) else None


def _require_memory(saved: Tensors) -> None:
    """Refuse a saved tensor whose storage has been freed. torch's operations would crash on it."""
    for tensor in saved:
        if tensor.numel() and not tensor.untyped_storage().nbytes():
            raise RuntimeError("The memory of a tensor that was saved for backward has been freed.")
