"""One kernel for a formula of one large tensor, a gate of two, or a norm in any spelling."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from nonlin.formula import Formula
from nonlin.kernels.outputs import Output
from nonlin.models.deferred import Expr
from nonlin.models.naming import name_with_values
from nonlin.models.operators import PRODUCTS, normalised
from nonlin.models.subgraph import Subgraph, largest_subgraph
from nonlin.models.thresholds import Category
from nonlin.ops import pointwise, uses_kernel
from nonlin.ops.calls import Call
from nonlin.ops.dispatch_cache import run_prepared
from nonlin.ops.elementwise import Pointwise
from nonlin.ops.recompute import may_be_recomputed
from nonlin.ops.row_formulas import operation_of
from nonlin.ops.rowwise import prepare_rowwise


def fuse(expr: Expr) -> Tensor | None:
    graph = largest_subgraph(expr) if expr.meta.has_kernel else None
    if graph is None or not can_fuse(graph):
        return None
    return run(graph) if not graph.pattern.is_cheap or _is_recomputable_product(graph) else None


def can_fuse(graph: Subgraph) -> bool:
    """Whether a kernel can produce torch's result without saving more for backward than torch."""
    root, pattern = graph.calls[-1], graph.pattern
    if pattern.formula.reduces and (root.writes_real_tensor or not root.meta.result.is_contiguous):
        return False
    if root.writes_real_tensor and graph.leaves[0] is not root.arguments[0]:
        return False
    tensors = [each for each in graph.leaves if type(each) is not Expr]
    return not (pattern.reads_masks or pattern.saves_more_than_torch) and uses_kernel(*tensors)


def _is_recomputable_product(graph: Subgraph) -> bool:
    """Whether this multiplies a kernel's output, so that fusing it lets backward recompute both."""
    is_product = graph.calls[0].func in PRODUCTS and graph.calls[0].meta.saves == (0, 1)
    if not (graph.pattern.needs_grad and (graph.pattern.input_count > 1 or is_product)):
        return False
    return any(may_be_recomputed(e.compute() if isinstance(e, Expr) else e) for e in graph.leaves)


def report_kernel(graph: Subgraph, values: Sequence[Any]) -> None:
    """Add the subgraph's formula to the report. Dropout is reported by its own rule."""
    if calls := [call for call in graph.calls if not call.meta.is_random]:
        formula, mode, reason = graph.pattern.formula, calls[0].mode, graph.pattern.reason
        if graph.calls[0].func is normalised and len(formula.parameters) >= 3:
            # A mean of 0, a scale of 1 and a shift of 0 leave only the formula after the norm.
            rest = [values[0], 0.0, 1.0, 0.0, *values[4:]]
            mode.report_kernel(
                calls,
                lambda: f"norm and {name_with_values(formula, rest)}",
                reason,
                Category.CHANNEL_NORM,
            )
        else:
            mode.report_kernel(calls, lambda: name_with_values(formula, values), reason)


def run(
    graph: Subgraph,
    formula: Formula | None = None,
    extra: Sequence[Any] = (),
    given: Mapping[int, Any] | None = None,
) -> Tensor:
    """Run the subgraph as one kernel. The result has the dtype and strides that torch would give.

    `formula` replaces the subgraph's own formula, and takes the `extra` values after its values.
    `given` is as in `Subgraph.values`.
    """
    root, own = graph.calls[-1], graph.values(given or {})
    formula = graph.pattern.formula if formula is None else formula
    report_kernel(graph, own)
    dtype, shape, strides, _, device = root.meta.result
    values = [*own, *extra]
    with root.running_kernel(values):
        if formula.reduces:
            return run_prepared(prepare_rowwise(operation_of(formula, dtype), dtype, *values))
        if root.writes_real_tensor:
            return pointwise(formula, *values, inplace=True)
        output = Output(shape, strides, dtype, device)
        return run_prepared(Call.prepare(Pointwise(formula, output=output), values))
