"""Dropout that saves a seed and no mask, in the same kernel as the formula before it."""

from typing import Any

from torch import Tensor

from nonlin.activations.random import dropout
from nonlin.formula import Formula
from nonlin.models import thresholds
from nonlin.models.deferred import Deferred, Expr, computed
from nonlin.models.operators import SeededDropout
from nonlin.models.rules import formula
from nonlin.models.subgraph import Subgraph, largest_subgraph
from nonlin.ops import uses_kernel
from nonlin.ops.noise import draw_seeds, dropped

REASON = "saves no mask"


def replace(
    mode: Any, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor | None:
    if not isinstance(p, int | float) or not 0 <= p < 1 or type(input) not in (Tensor, Deferred):
        return None
    if p == 0 or not training:
        return input
    return replace_own(mode, input, p, inplace) if mode.dropout else None


def replace_builtin(mode: Any, input: Tensor, p: float, train: bool) -> Tensor | None:
    return replace(mode, input, p, train)


def replace_own(mode: Any, input: Tensor, p: float, inplace: bool) -> Tensor | None:
    """Whether it is deferred or not, one seed gives one mask."""
    if not 0 < p < 1 or input.numel() < thresholds.on(input.is_cpu, thresholds.DROPOUT):
        return None
    is_pending = type(input) is Deferred and input.nonlin_expr.tensor is None
    if is_pending and input.is_contiguous() and input.is_floating_point():
        return mode.defer(SeededDropout(float(p), draw_seeds(input), inplace), (input,), {})
    if not uses_kernel(input := computed(input)) or 0 in input.stride():
        return None
    mode.note([], lambda: "dropout", REASON)
    return mode.run(dropout, (input, p, True, inplace), {}, is_kernel=True)


def fuse(expr: Expr) -> Tensor | None:
    if not expr.meta.is_random:
        return None
    graph = largest_subgraph(expr)
    if graph is None or graph.pattern.formula.reduces or not formula.fits(graph):
        expr.values()
        graph = largest_subgraph(expr)
    assert graph is not None
    return formula.run(graph, *joined_to(graph))


def joined_to(graph: Subgraph) -> tuple[Formula, list[Any]]:
    """For a graph that ends in dropout: the whole formula, and the values that dropout adds."""
    expr = graph.calls[-1]
    expr.owner.note([expr], lambda: "dropout", REASON)
    return dropped(graph.pattern.formula), [expr.func.p, *expr.func.seeds]
