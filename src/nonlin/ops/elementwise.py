"""Applying a pointwise formula: by its kernel where one may run, and otherwise through torch."""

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
from nonlin.ops.calls import Call, Gradients, Reads
from nonlin.ops.dispatch_cache import PreparedCall, finished
from nonlin.ops.guard import saved_tensor_hooks, uses_kernel
from nonlin.ops.in_place import InPlace, through_a_copy
from nonlin.ops.observing import OBSERVERS, is_observed, show


def pointwise(formula: Formula, *values: Any, inplace: bool = False) -> Tensor:
    """The formula of tensors and floats, one for each variable. `inplace` overwrites the first."""
    return finished(prepare_pointwise(formula, values, inplace))


def prepare_pointwise(
    formula: Formula, values: Sequence[Any], inplace: bool = False, sources: Sequence[Any] = ()
) -> Tensor | PreparedCall:
    """`pointwise`, short of running a kernel.

    If some values are other shapes of a vector, `sources` has the values with those vectors in
    their places. A kernel reads them as they are, which spares autograd the views.
    """
    if OBSERVERS and is_observed():
        again = partial(prepare_pointwise, formula, values, inplace, sources)
        return show(formula, values, inplace, lambda: finished(again()))
    if inplace:
        # An expanded tensor has elements that share their memory.
        if not uses_kernel(*values) or (0 in values[0].stride() and not values[0].is_contiguous()):
            return through_a_copy(partial(pointwise, formula), values)
        return InPlace.ready(Pointwise(formula), values)
    if not uses_kernel(*values):
        return fallback.apply(formula.key, values)
    if not sources:
        return Call.ready(Pointwise(formula), values)
    pairs = enumerate(zip(values, sources, strict=True))
    shapes = tuple([(index, view.shape) for index, (view, source) in pairs if view is not source])
    return (_Reshaping if shapes else Call).ready(Pointwise(formula, shapes), sources)


class _Reshaping(Call):
    operation: "Pointwise"

    def apply(self, tensors: Tensors, numbers: Numbers) -> Tensor:
        if self.has_gradients and saved_tensor_hooks():
            # A checkpoint's other run may take the fallback, which saves the views.
            views = self.operation.seen(joined(self.is_number, tensors, numbers))
            return finished(Call.ready(Pointwise(self.operation.formula), views))
        return Call.apply(self, tensors, numbers)


class Pointwise(NamedTuple):
    formula: Formula
    # The index of each value that the formula sees in another shape, and that shape.
    shapes: tuple[tuple[int, torch.Size], ...] = ()
    # What the result has to be like, where that does not follow from the values.
    output: Output | None = None

    def reads(self, values: Sequence[Any]) -> Reads:
        if self.formula.backward_reads != "nothing":
            return self.formula.backward_reads
        # The result's gradient takes the place of an x whose own gradient ignores it.
        (x, *others), _ = split(self.seen(values))
        shape, dtype = torch.broadcast_tensors(x, *others)[0].shape, result_dtype([x, *others])
        dtype = self.output.dtype if self.output else dtype
        has_learned = any(getattr(value, "requires_grad", False) for value in values[1:])
        return "input" if has_learned or (shape, dtype) != (x.shape, x.dtype) else "nothing"

    def plan(self, values: Sequence[Any]) -> Plan:
        return plan_for(
            self.formula, self.seen(values), [self.output.meta()] if self.output else []
        )

    def gradient_plan(
        self, values: Sequence[Any], needs_input_grad: tuple[bool, ...], grad_output: Tensor
    ) -> Plan:
        if self._is_identity():
            return lambda tensors, numbers: tensors[-1:]
        like = list(compress(values, needs_input_grad))
        return plan_for(
            self.formula.gradient(needs_input_grad), [*self.seen(values), grad_output], like
        )

    def gradients_in_torch(
        self, values: Sequence[Any], needs_input_grad: tuple[bool, ...], grad_output: Tensor
    ) -> Gradients:
        if self._is_identity():
            return [grad_output]
        formula, seen = self.formula, self.seen(values)
        if formula.noise is not None:
            formula, seen = noise.as_input(formula, seen, grad_output)
        found = fallback.gradients(
            formula.key, seen, needs_input_grad, grad_output, grad_output.dtype
        )
        pairs = zip(found, values, strict=True)
        return [gradient.reshape_as(value) for gradient, value in pairs if gradient is not None]

    def _is_identity(self) -> bool:
        return self.formula.outputs == self.formula.variables

    def seen(self, values: Sequence[Any]) -> list[Any]:
        seen = list(values)
        for index, shape in self.shapes:
            seen[index] = seen[index].view(shape)
        return seen
