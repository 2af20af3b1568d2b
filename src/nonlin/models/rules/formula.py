"""Any formula of one large tensor, a gate of two, or a norm however it is written: one kernel."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from nonlin.formula import Formula
from nonlin.kernels.outputs import Output
from nonlin.models.deferred import Expr
from nonlin.models.naming import name_with_values
from nonlin.models.operators import PRODUCTS, normalised
from nonlin.models.subgraph import Subgraph, largest_subgraph
from nonlin.ops import pointwise, uses_kernel
from nonlin.ops.calls import Call
from nonlin.ops.dispatch_cache import finished
from nonlin.ops.elementwise import Pointwise
from nonlin.ops.recompute import may_be_recomputed
from nonlin.ops.row_formulas import operation_of
from nonlin.ops.rowwise import prepare_rowwise


def fuse(expr: Expr) -> Tensor | None:
    graph = largest_subgraph(expr) if expr.meta.has_kernel else None
    if graph is None or not fits(graph) or (graph.pattern.is_cheap and not _is_late_gate(graph)):
        return None
    return run(graph, graph.pattern.formula, ())


def fits(graph: Subgraph) -> bool:
    """Whether a kernel can write the result that torch would give, and holds no more for it."""
    root, pattern = graph.calls[-1], graph.pattern
    if pattern.formula.reduces and (root.writes or not root.meta.result.is_contiguous):
        return False
    if root.writes and graph.leaves[0] is not root.arguments[0]:
        return False
    tensors = [each for each in graph.leaves if type(each) is not Expr]
    return not (pattern.reads_masks or pattern.holds_more) and uses_kernel(*tensors)


def _is_late_gate(graph: Subgraph) -> bool:
    """The product of an activation that had to be computed alone can still be recomputed."""
    is_product = graph.calls[0].func in PRODUCTS and graph.calls[0].meta.saves == (0, 1)
    if not (graph.pattern.needs_grad and (graph.pattern.inputs > 1 or is_product)):
        return False
    return any(may_be_recomputed(e.compute() if isinstance(e, Expr) else e) for e in graph.leaves)


def note(graph: Subgraph, values: Sequence[Any]) -> None:
    """Tell the report that a kernel runs the graph's formula."""
    if calls := [call for call in graph.calls if not call.meta.is_random]:
        calls[0].owner.note(calls, lambda: _name(graph, values), graph.pattern.gain)


def _name(graph: Subgraph, values: Sequence[Any]) -> str:
    formula = graph.pattern.formula
    if graph.calls[0].func is not normalised or len(formula.parameters) < 3:
        return name_with_values(formula, values)
    # With these statistics the norm does nothing, and what is left has a name.
    return f"norm and {name_with_values(formula, [values[0], 0.0, 1.0, 0.0, *values[4:]])}"


def run(
    graph: Subgraph, formula: Formula, more: Sequence[Any], given: Mapping[int, Any] | None = None
) -> Tensor:
    """The graph's formula, or one with `more` values, with torch's dtype and strides."""
    root, own = graph.calls[-1], graph.values(given or {})
    note(graph, own)
    dtype, shape, strides, _, device = root.meta.result
    values = [*own, *more]
    with root.owner.saving(values, is_kernel=root.state.hooks is not None):
        if formula.reduces:
            return finished(prepare_rowwise(operation_of(formula, dtype), dtype, *values))
        if root.writes:
            return pointwise(formula, *values, inplace=True)
        output = Output(shape, strides, dtype, device)
        return finished(Call.ready(Pointwise(formula, output=output), values))
