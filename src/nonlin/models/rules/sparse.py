"""Projection, formula, projection, where the formula is zero for most units: skip those."""

import torch.nn.functional as F
from torch import Tensor

from nonlin.formula.silence import silent_range
from nonlin.models.deferred import Expr, is_pending
from nonlin.models.naming import name_with_values
from nonlin.models.operators import PRODUCTS
from nonlin.models.rules.dropout import REASON
from nonlin.models.subgraph import largest_subgraph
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
    if (silent := silent_range(graph.pattern.formula, graph.numbers)) is None:
        return None

    input, *weights = first.values()
    before = first.compute()
    if not sparse.is_large(before, input) or not sparse.seems_sparse(
        before, input.shape[-1], silent
    ):
        return None
    up_input, *up_weights = up.values() if up else [input]
    down = sparse.Weights(*expr.values(1))
    with expr.owner.saving([input, up_input], is_kernel=expr.state.hooks is not None):
        found = sparse.activated(
            graph.pattern.formula, graph.numbers, silent, before, input, sparse.Weights(*weights)
        )
        if found and up:
            found = found.times(up_input, sparse.Weights(*up_weights))
        if found and dropout:
            found = found.dropped(dropout.func.p, dropout.func.seeds)
        result = None if found is None else found.projected(down)
    if result is not None:
        name = lambda: f"sparse {name_with_values(graph.pattern.formula, [before, *graph.numbers])}"  # noqa: E731
        expr.owner.note([first, expr], name, "skips the units that are zero")
        if dropout:
            expr.owner.note([dropout], lambda: "dropout", REASON)
    return result
