"""An operation specialised for its inputs' dtypes, shapes and strides, and its autograd node.

Everything that follows from those is decided once, to keep the overhead of forward and backward
low. An operation's "values" are its tensor and float arguments, in order.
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

# What is saved for backward in place of the first value. The other values are always saved.
type Saves = Literal["input", "output", "nothing"]
type Gradients = Sequence[Tensor | None]


class Operation(Protocol):
    """A differentiable function of tensors and floats. Equal operations share their calls."""

    @property
    def formula(self) -> Formula:
        """The formula of the output. The operation's calls are cached on it."""

    def saves(self, values: Sequence[Any]) -> Saves:
        """What backward needs in place of the first value."""

    def plan(self, values: Sequence[Any]) -> Plan:
        """The launch of the forward kernel."""

    def gradient_plan(
        self, values: Sequence[Any], needs_input_grad: tuple[bool, ...], grad_output: Tensor
    ) -> Plan:
        """The launch that returns the needed gradients. `grad_output` is its last tensor."""

    def gradients_in_torch(
        self, values: Sequence[Any], needs_input_grad: tuple[bool, ...], grad_output: Tensor
    ) -> Gradients:
        """The needed gradients from the fallback, which supports double backward."""


class Call:
    """Forward and backward of an operation, for values with the given metadata.

    `is_number` and `needs_input_grad` have an entry for each value.
    """

    def __init__(self, operation: Operation, values: Sequence[Any]) -> None:
        self.operation = operation
        self.saves = operation.saves(values)
        self.is_number = [type(value) is float for value in values]
        self.needs_input_grad = tuple(getattr(value, "requires_grad", False) for value in values)
        self.any_requires_grad = any(self.needs_input_grad)
        # Whether the operation's plan reproduces the output, with the same dtype and strides.
        self.can_recompute = True
        self._latest_backward: tuple[Callable[[Tensors], bool], Plan] | None = None
        self._prepare(values)

    @classmethod
    def prepare(cls, operation: Operation, values: Sequence[Any]) -> PreparedCall:
        """The cached call for these values. The caller must have checked `uses_kernel`."""
        key = cls, operation, kinds_of(values)
        call = cached(operation.formula, key, lambda: cls(operation, values))
        return PreparedCall(call.apply, *split(values))

    def _prepare(self, values: Sequence[Any]) -> None:
        self.run = self.operation.plan(values)

    def apply(self, tensors: Tensors, numbers: Numbers) -> Tensor:
        if self.any_requires_grad and is_grad_enabled():
            return _record((self, numbers), *tensors)
        return self.run(tensors, numbers)[0]

    def save(self, node: Any, tensors: Tensors, result: Tensor) -> None:
        node.set_materialize_grads(False)
        if self.saves == "input":
            node.save_for_backward(*tensors)
        elif self.saves == "output":
            node.save_for_backward(result, *tensors[1:])
        else:
            node.save_for_backward(*tensors[1:])

    def values(self, saved: Tensors, numbers: Numbers, placeholder: Tensor | None) -> list[Any]:
        """Rebuild the values. If nothing was saved for the first, `placeholder` replaces it."""
        tensors = [placeholder, *saved] if self.saves == "nothing" else saved
        return joined(self.is_number, tensors, numbers)

    def gradients(self, tensors: Tensors, numbers: Numbers) -> Gradients:
        """A gradient or None for each input tensor, given the saved tensors and `grad_output`."""
        is_plain = not (is_traced() or is_grad_enabled())
        if is_plain and (latest := self._latest_backward) and latest[0](tensors):
            return latest[1](tensors, numbers)
        *saved, grad_output = tensors
        values = self.values(saved, numbers, grad_output)
        if not (is_plain and uses_kernel(*tensors)):
            _require_memory(saved)
            return self._with_nones(
                self.operation.gradients_in_torch(values, self.needs_input_grad, grad_output)
            )
        plan = self._for_backward(
            self.operation.gradient_plan(values, self.needs_input_grad, grad_output)
        )
        self._latest_backward = tensor_guard(tensors), plan
        return plan(tensors, numbers)

    def _for_backward(self, plan: Plan) -> Callable[[Tensors, Numbers], Any]:
        """Adapt a gradient plan to backward's arguments and return value."""
        has_placeholder = self.saves == "nothing"
        all_need_grad = self.needs_input_grad.count(True) == self.is_number.count(False)
        if all_need_grad and not has_placeholder:
            return plan
        return lambda tensors, numbers: self._with_nones(
            plan((tensors[-1], *tensors) if has_placeholder else tensors, numbers)
        )

    def _with_nones(self, gradients: Gradients) -> Gradients:
        """Insert None for each tensor that needs no gradient."""
        found, pairs = iter(gradients), zip(self.needs_input_grad, self.is_number, strict=True)
        return [
            next(found) if needs_input_grad else None
            for needs_input_grad, is_number in pairs
            if not is_number
        ]


class Nonlin(torch.autograd.Function):
    """The autograd node of any `Call`. `recorded` is the call and its float arguments."""

    @staticmethod
    def forward(ctx: Any, recorded: tuple[Call, Numbers], *tensors: Tensor) -> Tensor:
        call, numbers = ctx.recorded = recorded
        (result,) = call.run(tensors, numbers)
        call.save(ctx, tensors, result)
        return result

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_output is None:  # As in torch, an undefined gradient is not turned into zeros.
            return (None,) * len(ctx.needs_input_grad)
        call, numbers = ctx.recorded
        return None, *call.gradients((*ctx.saved_tensors, grad_output), numbers)


_record = direct_apply(Nonlin)


def recorded_call(node: Any) -> tuple[Call, Numbers] | None:
    """The `Call` that recorded this autograd node and its floats, or None for any other node."""
    recorded = getattr(node, "recorded", None)
    return recorded if isinstance(recorded, tuple) and isinstance(recorded[0], Call) else None


def _require_memory(saved: Tensors) -> None:
    """Raise if a saved tensor's storage has been freed, since torch's operations would crash."""
    for tensor in saved:
        if tensor.numel() and not tensor.untyped_storage().nbytes():
            raise RuntimeError("The memory of a tensor that was saved for backward has been freed.")
