"""Operations that reduce along the last dimension: a formula, and its gradients as stated."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nonlin.formula import Formula
from nonlin.formula.graph import Node
from nonlin.formula.reductions import COUNT
from nonlin.kernels.launcher import Plan, plan_for
from nonlin.ops.calls import Call, Gradients, Reads
from nonlin.ops.dispatch_cache import PreparedCall

# From the values, `needs_input_grad` and `grad_output`, to the gradients that are needed.
type InTorch = Callable[[Sequence[Any], Sequence[bool], Tensor], Gradients]

GRAD_OUTPUT = Node("input", value="grad_output")


@dataclass(frozen=True, eq=False)
class RowOperation:
    """`gradients` has a graph for each leading variable, in terms of INCOMING and the variables.

    If backward `reads` the output, then there the first variable stands for the output.
    """

    variables: tuple[Node, ...]
    value: Node
    gradients: tuple[Node, ...]
    reads: Reads
    # The gradients in torch's operations, differentiable again.
    gradients_in_torch: InTorch
    _formulas: dict[object, Formula] = field(default_factory=dict)

    def formula(self, needs_input_grad: tuple[bool, ...] = ()) -> Formula:
        """The value's formula or, if any is needed, that of the gradients."""
        if needs_input_grad not in self._formulas:
            targets = [index for index, is_wanted in enumerate(needs_input_grad) if is_wanted]
            variables = [*self.variables, COUNT, *[GRAD_OUTPUT] * bool(needs_input_grad)]
            outputs = [self.gradients[index] for index in targets] or [self.value]
            self._formulas[needs_input_grad] = Formula(variables, outputs, targets)
        return self._formulas[needs_input_grad]


def prepare_rowwise(operation: RowOperation, dtype: torch.dtype, *values: Any) -> PreparedCall:
    """The caller has found that a kernel may run. Rows have two columns or more."""
    return Call.ready(_Rowwise(operation, dtype), (*values, float(values[0].shape[-1])))


class _Rowwise(NamedTuple):
    operation: RowOperation
    dtype: torch.dtype

    @property
    def formula(self) -> Formula:
        return self.operation.formula()

    def reads(self, values: Sequence[Any]) -> Reads:
        return self.operation.reads

    def plan(self, values: Sequence[Any]) -> Plan:
        like = torch.empty(values[0].shape, dtype=self.dtype, device="meta")
        return plan_for(self.formula, values, [like])

    def gradient_plan(
        self, values: Sequence[Any], needs_input_grad: tuple[bool, ...], grad_output: Tensor
    ) -> Plan:
        return plan_for(self.operation.formula(needs_input_grad), [*values, grad_output])

    def gradients_in_torch(
        self, values: Sequence[Any], needs_input_grad: tuple[bool, ...], grad_output: Tensor
    ) -> Gradients:
        return self.operation.gradients_in_torch(values[:-1], needs_input_grad[:-1], grad_output)


def by_autograd(function: Callable[..., Tensor]) -> InTorch:
    """Gradients in torch, from running `function` on the values again."""

    def gradients(
        values: Sequence[Any], needs_input_grad: Sequence[bool], grad_output: Tensor
    ) -> Gradients:
        goes_on = torch.is_grad_enabled()
        with torch.enable_grad():
            fresh = [_source(v) if w else v for v, w in zip(values, needs_input_grad, strict=True)]
            result = function(*fresh).to(grad_output.dtype)
        sources = list(itertools.compress(fresh, needs_input_grad))
        return torch.autograd.grad(result, sources, grad_output, create_graph=goes_on)

    return gradients


def gradients_of(
    function: Callable[..., Tensor],
    values: Sequence[Any],
    needed: Sequence[bool],
    grad_output: Tensor,
) -> list[Tensor | None]:
    """Those of `by_autograd` as a backward returns them, with None for each that is not needed."""
    found = iter(by_autograd(function)(values, needed, grad_output))
    return [next(found) if each else None for each in needed]


def _source(value: Tensor) -> Tensor:
    """A view, so that one tensor given twice gets each share once. It may have been frozen."""
    return value.view_as(value) if value.requires_grad else value.detach().requires_grad_()
