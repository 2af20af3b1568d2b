"""Dropout that saves a seed instead of a mask, in the same kernel as the formula before it."""

from typing import Any

from torch import Tensor

from nonlin.activations.random import dropout
from nonlin.formula import Formula
from nonlin.models import thresholds
from nonlin.models.deferred import Deferred, Expr, Mode, computed
from nonlin.models.operators import SeededDropout
from nonlin.models.rules import formula
from nonlin.models.subgraph import Subgraph, largest_subgraph
from nonlin.models.thresholds import Category
from nonlin.ops import uses_kernel
from nonlin.ops.noise import draw_seeds, dropped

REASON = "saves no mask"


def replace(
    mode: Mode, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor | None:
    """Replaces `F.dropout`."""
    if not isinstance(p, int | float) or not 0 <= p < 1 or type(input) not in (Tensor, Deferred):
        return None
    if p == 0 or not training:
        return input
    return replace_own(mode, input, p, inplace) if mode.dropout else None


def replace_builtin(mode: Mode, input: Tensor, p: float, train: bool) -> Tensor | None:
    """Replaces `torch.dropout`."""
    return replace(mode, input, p, train)


def replace_own(mode: Mode, input: Tensor, p: float, inplace: bool) -> Tensor | None:
    """Replaces nonlin's dropout. A seed gives the same mask whether or not the call is deferred."""
    if not 0 < p < 1 or input.numel() < thresholds.on(input.is_cpu, thresholds.DROPOUT):
        return None
    is_pending = type(input) is Deferred and input.nonlin_expr.tensor is None
    if is_pending and input.is_contiguous() and input.is_floating_point():
        return mode.defer(SeededDropout(float(p), draw_seeds(input), inplace), (input,), {})
    if not uses_kernel(input := computed(input)) or 0 in input.stride():
        return None
    mode.report_kernel([], "dropout", REASON, Category.DROPOUT)
    return mode.run(dropout, (input, p, True, inplace), {}, is_kernel=True)


def fuse(expr: Expr) -> Tensor | None:
    if not expr.meta.is_random:
        return None
    graph = largest_subgraph(expr)
    if graph is None or graph.pattern.formula.reduces or not formula.can_fuse(graph):
        expr.values()
        graph = largest_subgraph(expr)
    assert graph is not None
    return formula.run(graph, *with_dropout(graph))


def with_dropout(graph: Subgraph) -> tuple[Formula, list[Any]]:
    """For a subgraph that ends in dropout: the formula with dropout, and its extra values."""
    expr = graph.calls[-1]
    expr.mode.report_kernel([expr], "dropout", REASON, Category.DROPOUT)
    return dropped(graph.pattern.formula), [expr.func.p, *expr.func.seeds]
