"""Applying a pointwise formula: with its kernel where one can run, or else with the fallback."""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nonlin.formula import Formula
from nonlin.kernels.launcher import Plan, plan_for
from nonlin.kernels.operands import Numbers, Tensors, joined, split
from nonlin.kernels.outputs import Output
from nonlin.kernels.promotion import result_dtype
from nonlin.ops import fallback, noise
from nonlin.ops.calls import Call, Gradients, Saves
from nonlin.ops.dispatch_cache import PreparedCall, run_prepared
from nonlin.ops.guard import saved_tensor_hooks, uses_kernel
from nonlin.ops.in_place import InPlace, through_a_copy
from nonlin.ops.observing import OBSERVERS, call_observer, is_observed


def pointwise(formula: Formula, *values: Any, inplace: bool = False) -> Tensor:
    """Apply a formula to a tensor or float for each variable. `inplace` overwrites the first."""
    return run_prepared(prepare_pointwise(formula, values, inplace))


def prepare_pointwise(
    formula: Formula, values: Sequence[Any], inplace: bool = False, sources: Sequence[Any] = ()
) -> Tensor | PreparedCall:
    """Like `pointwise`, but a kernel's call is returned without being run.

    If some values are reshaped views of vectors, `sources` lists the same values with the original
    vectors instead. The kernel reads those directly, so autograd records no views.
    """
    if OBSERVERS and is_observed():
        again = partial(prepare_pointwise, formula, values, inplace, sources)
        return call_observer(formula, values, inplace, lambda: run_prepared(again()))
    if inplace:
        # An expanded tensor has elements that share their memory.
        if not uses_kernel(*values) or (0 in values[0].stride() and not values[0].is_contiguous()):
            return through_a_copy(partial(pointwise, formula), values)
        return InPlace.prepare(Pointwise(formula), values)
    if not uses_kernel(*values):
        return fallback.apply(formula.key, values)
    if not sources:
        return Call.prepare(Pointwise(formula), values)
    pairs = enumerate(zip(values, sources, strict=True))
    shapes = tuple([(index, view.shape) for index, (view, source) in pairs if view is not source])
    return (_Reshaping if shapes else Call).prepare(Pointwise(formula, shapes), sources)


class _Reshaping(Call):
    """A call that takes vectors and reads them in a broadcastable shape."""

    operation: "Pointwise"

    def apply(self, tensors: Tensors, numbers: Numbers) -> Tensor:
        if self.any_requires_grad and saved_tensor_hooks():
            # Both runs of a checkpoint must save the same shapes, and the fallback saves the views.
            views = self.operation.viewed(joined(self.is_number, tensors, numbers))
            return run_prepared(Call.prepare(Pointwise(self.operation.formula), views))
        return Call.apply(self, tensors, numbers)


class Pointwise(NamedTuple):
    """The `Operation` of a pointwise formula."""

    formula: Formula
    # The index and the new shape of each value that is viewed before the formula reads it.
    shapes: tuple[tuple[int, torch.Size], ...] = ()
    # The output's shape, strides and dtype, where they do not follow from the values.
    output: Output | None = None

    def saves(self, values: Sequence[Any]) -> Saves:
        if self.formula.backward_reads != "nothing":
            return self.formula.backward_reads
        # x's gradient does not depend on x, so `grad_output` can replace x if their metadata match.
        (x, *others), _ = split(self.viewed(values))
        shape, dtype = torch.broadcast_tensors(x, *others)[0].shape, result_dtype([x, *others])
        dtype = self.output.dtype if self.output else dtype
        has_parameter_grad = any(getattr(value, "requires_grad", False) for value in values[1:])
        return "input" if has_parameter_grad or (shape, dtype) != (x.shape, x.dtype) else "nothing"

    def plan(self, values: Sequence[Any]) -> Plan:
        return plan_for(
            self.formula, self.viewed(values), [self.output.meta()] if self.output else []
        )

    def gradient_plan(
        self, values: Sequence[Any], needs_input_grad: tuple[bool, ...], grad_output: Tensor
    ) -> Plan:
        if self._is_identity():
            return lambda tensors, numbers: tensors[-1:]
        like = list(compress(values, needs_input_grad))
        return plan_for(
            self.formula.gradient(needs_input_grad), [*self.viewed(values), grad_output], like
        )

    def gradients_in_torch(
        self, values: Sequence[Any], needs_input_grad: tuple[bool, ...], grad_output: Tensor
    ) -> Gradients:
        if self._is_identity():
            return [grad_output]
        formula, viewed = self.formula, self.viewed(values)
        if formula.noise is not None:
            formula, viewed = noise.as_input(formula, viewed, grad_output)
        found = fallback.gradients(
            formula.key, viewed, needs_input_grad, grad_output, grad_output.dtype
        )
        pairs = zip(found, values, strict=True)
        return [gradient.reshape_as(value) for gradient, value in pairs if gradient is not None]

    def _is_identity(self) -> bool:
        return self.formula.outputs == self.formula.variables

    def viewed(self, values: Sequence[Any]) -> list[Any]:
        """The values in the shapes in which the formula reads them."""
        viewed = list(values)
        for index, shape in self.shapes:
            viewed[index] = viewed[index].view(shape)
        return viewed
