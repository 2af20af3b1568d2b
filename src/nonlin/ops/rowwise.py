"""Operations that reduce along the last dimension: a formula, and its gradients as stated."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nonlin.formula import Formula
from nonlin.formula.calculus import derivative
from nonlin.formula.graph import Node, rebuild, substitute
from nonlin.formula.primitives import plus, times
from nonlin.kernels.launcher import Plan, plan_for
from nonlin.kernels.plain import evaluate
from nonlin.ops.calls import Call, Gradients, Reads
from nonlin.ops.shortcuts import Ready

# From the values, which of them are wanted and the incoming gradient, to the wanted gradients.
type InTorch = Callable[[Sequence[Any], Sequence[bool], Tensor], Gradients]

INCOMING = Node("input", value="incoming gradient")
# The number of columns. It is every row formula's last variable, which `prepare_rowwise` adds.
COUNT = Node("parameter", value="count")


def row_sum(term: Node, *condition: Node) -> Node:
    """With a condition on the row, the sum may be skipped where that does not hold."""
    return Node("row_sum", term, *condition)


def row_mean(term: Node, *condition: Node) -> Node:
    return row_sum(term, *condition) * (1 / COUNT)


def row_max(term: Node, *condition: Node) -> Node:
    """The largest element that is not NaN."""
    return Node("row_max", term, *condition)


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

    def formula(self, wanted: tuple[bool, ...] = ()) -> Formula:
        """The value's formula or, if any are wanted, that of the gradients."""
        if wanted not in self._formulas:
            targets = [index for index, is_wanted in enumerate(wanted) if is_wanted]
            variables = [*self.variables, COUNT, *[INCOMING] * bool(wanted)]
            outputs = [self.gradients[index] for index in targets] or [self.value]
            self._formulas[wanted] = Formula(variables, outputs, targets)
        return self._formulas[wanted]


def derived(variables: Sequence[Node], value: Node, dtype: torch.dtype) -> RowOperation:
    """The operation of a graph with row sums, whose gradients follow from the chain rule."""
    # For the variable that stands for each sum, what is summed, and the whole sum as it was.
    summands: dict[Node, Node] = {}
    meanings: dict[Node, Node] = {}

    def named(node: Node) -> Node:
        if node.op != "row_sum":
            return node
        name = Node("parameter", value=f"sum {len(summands)}")
        summands[name], meanings[name] = node.args[0], substitute(node, meanings)
        return name

    # Each part of the graph, with the sums in it as variables, and the gradient that it gets.
    parts = [(INCOMING, rebuild([value], named)[0])]

    def gradient(variable: Node) -> Node:
        terms = [times(outer, derivative(part, variable)) for outer, part in parts]
        return substitute(functools.reduce(plus, terms), meanings)

    for name, summand in reversed(summands.items()):
        parts.append((row_sum(gradient(name)), summand))
    formula = Formula([*variables, COUNT], [value])

    def in_torch(*values: Any) -> Tensor:
        return evaluate(formula.key, [*values, float(values[0].shape[-1])], dtype)

    gradients = tuple(map(gradient, variables))
    return RowOperation(tuple(variables), value, gradients, "input", by_autograd(in_torch))


def prepare_rowwise(operation: RowOperation, dtype: torch.dtype, *values: Any) -> Ready:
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
        self, values: Sequence[Any], wanted: tuple[bool, ...], incoming: Tensor
    ) -> Plan:
        return plan_for(self.operation.formula(wanted), [*values, incoming])

    def gradients_in_torch(
        self, values: Sequence[Any], wanted: tuple[bool, ...], incoming: Tensor
    ) -> Gradients:
        return self.operation.gradients_in_torch(values[:-1], wanted[:-1], incoming)


def by_autograd(function: Callable[..., Tensor]) -> InTorch:
    """Gradients in torch, from running `function` on the values again."""

    def gradients(values: Sequence[Any], wanted: Sequence[bool], incoming: Tensor) -> Gradients:
        goes_on = torch.is_grad_enabled()
        with torch.enable_grad():
            fresh = [_source(v) if w else v for v, w in zip(values, wanted, strict=True)]
            result = function(*fresh).to(incoming.dtype)
        sources = list(itertools.compress(fresh, wanted))
        return torch.autograd.grad(result, sources, incoming, create_graph=goes_on)

    return gradients


def gradients_of(
    function: Callable[..., Tensor], values: Sequence[Any], needed: Sequence[bool], incoming: Tensor
) -> list[Tensor | None]:
    """Those of `by_autograd` as a backward returns them, with None for each that is not needed."""
    found = iter(by_autograd(function)(values, needed, incoming))
    return [next(found) if each else None for each in needed]


def _source(value: Tensor) -> Tensor:
    """A view, so that one tensor given twice gets each share once. It may have been frozen."""
    return value.view_as(value) if value.requires_grad else value.detach().requires_grad_()
