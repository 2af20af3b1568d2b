"""A formula whose inputs are parts of one tensor, and whose gradient is written as one tensor."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nonlin.formula import Formula
from nonlin.internals import raw_view
from nonlin.kernels.launcher import Plan, kernel_into, plan_for
from nonlin.kernels.operands import Numbers, Tensors, joined
from nonlin.kernels.outputs import Output
from nonlin.ops.calls import Call, Gradients, Saves
from nonlin.ops.dispatch_cache import PreparedCall, run_prepared
from nonlin.ops.elementwise import Pointwise, prepare_pointwise
from nonlin.ops.guard import uses_kernel
from nonlin.ops.observing import OBSERVERS, call_observer, is_observed


class Slices(NamedTuple):
    """The slices of a packed tensor that are a formula's inputs, in order."""

    dim: int
    # The start, stop and step of each along `dim`.
    parts: tuple[tuple[int, int | None, int], ...]

    def of(self, packed: Tensor) -> list[Tensor]:
        return [packed[(*[slice(None)] * self.dim, slice(*part))] for part in self.parts]

    def for_kernels(self, example: Tensor) -> Callable[[Tensor], list[Tensor]]:
        """A faster `of` for tensors laid out like `example`. Its views bypass autograd."""
        start = example.storage_offset()
        parts = [(tuple(p.shape), p.stride(), p.storage_offset() - start) for p in self.of(example)]
        return lambda packed: [raw_view(packed, *part) for part in parts]


def prepare_packed(
    formula: Formula, packed: Tensor, slices: Slices, *parameters: Any
) -> Tensor | PreparedCall:
    """Apply a formula to slices. Autograd would pad each slice's gradient and add them up."""
    operation, values = _Packed(formula, slices), (packed, *parameters)
    if OBSERVERS and is_observed():
        again = partial(prepare_packed, formula, packed, slices, *parameters)
        return call_observer(
            formula, operation.unpacked(values), False, lambda: run_prepared(again())
        )
    if all(type(each) is float for each in parameters) and uses_kernel(packed):
        return Call.prepare(operation, values)
    return prepare_pointwise(formula, operation.unpacked(values))


class _Packed(NamedTuple):
    formula: Formula
    slices: Slices

    def unpacked(self, values: Sequence[Any]) -> list[Any]:
        is_parameter = [not is_input for is_input in self._inputs()]
        return joined(is_parameter, self.slices.of(values[0]), values[1:])

    def saves(self, values: Sequence[Any]) -> Saves:
        return "input"

    def plan(self, values: Sequence[Any]) -> Plan:
        plan, parts = (
            plan_for(self.formula, self.unpacked(values)),
            self.slices.for_kernels(values[0]),
        )
        return lambda tensors, numbers: plan(parts(tensors[0]), numbers)

    def gradient_plan(
        self, values: Sequence[Any], needs_input_grad: tuple[bool, ...], grad_output: Tensor
    ) -> Plan:
        allocate = Output.like(values[0]).allocator()
        example = torch.empty_like(values[0], device="meta")
        formula = self.formula.gradient(self._inputs())
        kernel = kernel_into(
            formula, [*self.unpacked(values), grad_output], self.slices.of(example)
        )
        parts, gradients = self.slices.for_kernels(values[0]), self.slices.for_kernels(example)

        def run(tensors: Tensors, numbers: Numbers) -> Tensors:
            whole = allocate()
            kernel((*parts(tensors[0]), tensors[1], *gradients(whole)), numbers)
            return (whole,)

        return run

    def gradients_in_torch(
        self, values: Sequence[Any], needs_input_grad: tuple[bool, ...], grad_output: Tensor
    ) -> Gradients:
        unpacked = self.unpacked(values)
        parts: Any = Pointwise(self.formula).gradients_in_torch(
            unpacked, self._inputs(), grad_output
        )
        whole = parts[0].new_zeros(values[0].shape)
        for index, part in enumerate(parts):
            self.slices.of(whole)[index].copy_(part)
        return [whole]

    def _inputs(self) -> tuple[bool, ...]:
        return tuple(variable.op == "input" for variable in self.formula.variables)
