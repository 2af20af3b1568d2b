"""Projection, formula, projection, skipping the hidden units for which the formula is zero."""

import torch.nn.functional as F
from torch import Tensor

from nonlin.formula.inactive import inactive_range
from nonlin.models.deferred import Expr, is_pending
from nonlin.models.naming import name_with_values
from nonlin.models.operators import PRODUCTS
from nonlin.models.rules.dropout import REASON
from nonlin.models.subgraph import largest_subgraph
from nonlin.models.thresholds import Category
from nonlin.ops import sparse


def fuse(expr: Expr) -> Tensor | None:
    """down(dropout(formula(first(x)) · up(x))), in which dropout and `up` are optional."""
    if (
        expr.projections < 2
        or expr.func is not F.linear
        or not is_pending(hidden := expr.arguments[0])
    ):
        return None
    if expr.meta.result.device.type != "cpu":
        return None
    dropout = up = None
    if hidden.meta.is_random:
        dropout, hidden = hidden, hidden.arguments[0]
    if is_pending(hidden) and hidden.func in PRODUCTS and all(map(is_pending, hidden.arguments)):
        factors = sorted(hidden.arguments, key=lambda each: each.func is F.linear)
        if factors[1].func is F.linear and factors[1].users == 1:
            hidden, up = factors
    graph = largest_subgraph(hidden) if is_pending(hidden) else None
    if graph is None or graph.pattern.formula.reduces or graph.leaves[1:]:
        return None
    (first,) = graph.leaves
    if not isinstance(first, Expr) or not is_pending(first) or first.func is not F.linear:
        return None
    formula = graph.pattern.formula
    if (silent := inactive_range(formula, graph.numbers)) is None:
        return None

    input, *weights = first.values()
    pre_activation = first.compute()
    if not sparse.is_large(pre_activation, input) or not sparse.seems_sparse(
        pre_activation, input.shape[-1], silent
    ):
        return None
    up_input, *up_weights = up.values() if up else [input]
    down = sparse.Weights(*expr.values(1))
    with expr.running_kernel([input, up_input]):
        found = sparse.activated(
            formula,
            graph.numbers,
            silent,
            pre_activation,
            input,
            sparse.Weights(*weights),
        )
        if found and up:
            found = found.times(up_input, sparse.Weights(*up_weights))
        if found and dropout:
            found = found.dropped(dropout.func.p, dropout.func.seeds)
        result = None if found is None else found.projected(down)
    if result is not None:
        expr.mode.report_kernel(
            [first, expr],
            lambda: "sparse " + name_with_values(formula, [pre_activation, *graph.numbers]),
            "skips the units that are zero",
        )
        if dropout:
            expr.mode.report_kernel([dropout], "dropout", REASON, Category.DROPOUT)
    return result
