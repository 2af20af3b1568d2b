"""Operations that reduce along the last dimension: a formula, and its gradients as stated."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from nonlin.formula import Formula
from nonlin.formula.graph import Node
from nonlin.kernels.launcher import launch
from nonlin.ops.guard import direct_apply, records, uses_kernel
from nonlin.ops.saving import Reads, in_places, require_memory, restored, save

INCOMING = Node("input", value="incoming gradient")
# The number of columns. It is every row formula's last variable, and `rowwise` supplies it.
COUNT = Node("parameter", value="count")


def row_sum(term: Node, *condition: Node) -> Node:
    """With a condition on the row, the sum may be skipped where that does not hold."""
    return Node("row_sum", term, *condition)


def row_mean(term: Node, *condition: Node) -> Node:
    return row_sum(term, *condition) * (1 / COUNT)


def row_max(term: Node, *condition: Node) -> Node:
    """The largest element that is not NaN."""
    return Node("row_max", term, *condition)


@dataclass(frozen=True)
class RowOperation:
    """`gradients` has a graph for each leading variable, in terms of INCOMING and the variables.

    If backward `reads` the output, then there the first variable stands for the output.
    """

    variables: tuple[Node, ...]
    value: Node
    gradients: tuple[Node, ...]
    reads: Reads
    # The gradients in torch's operations, differentiable again: (values, incoming) -> gradients.
    gradients_in_torch: Callable[[Sequence[Any], Tensor], Sequence[Tensor | None]]
    _formulas: dict[object, Formula] = field(default_factory=dict, compare=False)

    def formula(self, wanted: tuple[bool, ...] = ()) -> Formula:
        """The value's formula or, if any are wanted, that of the gradients."""
        if wanted not in self._formulas:
            targets = [index for index, is_wanted in enumerate(wanted) if is_wanted]
            variables = [*self.variables, COUNT, *[INCOMING] * bool(wanted)]
            outputs = [self.gradients[index] for index in targets] or [self.value]
            self._formulas[wanted] = Formula(variables, outputs, targets)
        return self._formulas[wanted]


def rowwise(operation: RowOperation, dtype: torch.dtype, *values: Any) -> Tensor:
    """Run the kernel, which the caller has found may run. Rows have two columns or more."""
    if records(values):
        return _apply((operation, dtype), *values)
    return _run((operation, dtype), values)


def _run(recipe: tuple[RowOperation, torch.dtype], values: Sequence[Any]) -> Tensor:
    operation, dtype = recipe
    x = values[0]
    result = torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)
    launch(operation.formula(), (*values, float(x.shape[-1])), out=(result,))
    return result


class _Rowwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recipe: tuple[RowOperation, torch.dtype], *values: Any) -> Tensor:
        result = _run(recipe, values)
        ctx.formula, ctx.repeat = recipe, _run
        save(ctx, values, recipe[0].reads, result)
        return result

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        operation, _ = ctx.formula
        values, wanted = restored(ctx, None), ctx.needs_input_grad[1:]
        if torch.is_grad_enabled() or not uses_kernel(*values, incoming):
            require_memory(values, incoming)
            return None, *operation.gradients_in_torch(values, incoming)
        count = float(incoming.shape[-1])
        found = launch(operation.formula(wanted), (*values, count, incoming))
        return None, *in_places(found, wanted)


_apply = direct_apply(_Rowwise)


def by_autograd(
    function: Callable[..., Tensor],
) -> Callable[[Sequence[Any], Tensor], Sequence[Tensor | None]]:
    """Gradients in torch, from running `function` on the values again."""

    def gradients(values: Sequence[Any], incoming: Tensor) -> Sequence[Tensor | None]:
        goes_on = torch.is_grad_enabled()
        wanted = [getattr(value, "requires_grad", False) for value in values]
        with torch.enable_grad():
            # A view of each, so that one tensor given twice gets each share once.
            fresh = [v.view_as(v) if w else v for v, w in zip(values, wanted, strict=True)]
            result = function(*fresh).to(incoming.dtype)
        sources = [value for value, is_wanted in zip(fresh, wanted, strict=True) if is_wanted]
        return in_places(
            torch.autograd.grad(result, sources, incoming, create_graph=goes_on), wanted
        )

    return gradients
