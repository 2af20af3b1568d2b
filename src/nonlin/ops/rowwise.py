"""Operations that reduce along the last dimension: a formula and its explicit gradients."""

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
from nonlin.ops.calls import Call, Gradients, Saves
from nonlin.ops.dispatch_cache import PreparedCall

# Takes the values, `needs_input_grad` and `grad_output`, and returns the needed gradients.
type FallbackGradients = Callable[[Sequence[Any], Sequence[bool], Tensor], Gradients]

GRAD_OUTPUT = Node("input", value="grad_output")


@dataclass(frozen=True, eq=False)
class RowOperation:
    """`gradients` has a graph for each leading variable, in terms of GRAD_OUTPUT and the variables.

    If the operation `saves` its output, the first variable in those graphs stands for the output.
    """

    variables: tuple[Node, ...]
    value: Node
    gradients: tuple[Node, ...]
    saves: Saves
    # The fallback's gradients, which support double backward.
    gradients_in_torch: FallbackGradients
    _formulas: dict[object, Formula] = field(default_factory=dict)

    def formula(self, needs_input_grad: tuple[bool, ...] = ()) -> Formula:
        """The formula of the output or, given `needs_input_grad`, of the needed gradients."""
        if needs_input_grad not in self._formulas:
            targets = [index for index, is_needed in enumerate(needs_input_grad) if is_needed]
            variables = [*self.variables, COUNT, *[GRAD_OUTPUT] * bool(needs_input_grad)]
            outputs = [self.gradients[index] for index in targets] or [self.value]
            self._formulas[needs_input_grad] = Formula(variables, outputs, targets)
        return self._formulas[needs_input_grad]


def prepare_rowwise(operation: RowOperation, dtype: torch.dtype, *values: Any) -> PreparedCall:
    """The caller must have checked `uses_kernel`, and that rows have at least two columns."""
    return Call.prepare(_Rowwise(operation, dtype), (*values, float(values[0].shape[-1])))


class _Rowwise(NamedTuple):
    operation: RowOperation
    dtype: torch.dtype

    @property
    def formula(self) -> Formula:
        return self.operation.formula()

    def saves(self, values: Sequence[Any]) -> Saves:
        return self.operation.saves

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


def by_autograd(function: Callable[..., Tensor]) -> FallbackGradients:
    """Fallback gradients that run `function` again and differentiate it with autograd."""

    def gradients(
        values: Sequence[Any], needs_input_grad: Sequence[bool], grad_output: Tensor
    ) -> Gradients:
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            fresh = [
                _as_grad_input(v) if w else v for v, w in zip(values, needs_input_grad, strict=True)
            ]
            result = function(*fresh).to(grad_output.dtype)
        sources = list(itertools.compress(fresh, needs_input_grad))
        return torch.autograd.grad(result, sources, grad_output, create_graph=create_graph)

    return gradients


def gradients_of(
    function: Callable[..., Tensor],
    values: Sequence[Any],
    needed: Sequence[bool],
    grad_output: Tensor,
) -> list[Tensor | None]:
    """The gradients of `by_autograd` as backward returns them, with None where not needed."""
    found = iter(by_autograd(function)(values, needed, grad_output))
    return [next(found) if each else None for each in needed]


def _as_grad_input(value: Tensor) -> Tensor:
    """A separate autograd input, even if the tensor is passed twice or has since been frozen."""
    return value.view_as(value) if value.requires_grad else value.detach().requires_grad_()
