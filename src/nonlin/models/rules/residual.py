"""activation(norm(x) + shortcut), the end of a residual block, as one recomputable kernel.

Other sums of two large tensors are not fused, since the kernel would have to save both. Here that
costs nothing: the norm saves `x` anyway, and the shortcut is the previous block's output.
"""

from torch import Tensor

from nonlin.models.deferred import Expr, is_pending
from nonlin.models.operators import normalised
from nonlin.models.pattern import Pattern
from nonlin.models.rules import formula
from nonlin.models.rules.projection import is_sum
from nonlin.models.subgraph import Subgraph


def fuse(expr: Expr) -> Tensor | None:
    """The activation is optional."""
    is_formula = expr.meta.has_kernel and not (expr.meta.reduces or expr.meta.is_random)
    if expr.depth < 2 or not is_formula or expr.writes_real_tensor or not expr.state.grad_enabled:
        return None
    calls = [expr] if len(expr.operands) > 1 else [expr.operands[0], expr]
    if not is_pending(join := calls[0]) or not is_sum(join) or join.users > (join is not expr):
        return None
    norm, other = sorted(join.operands, key=lambda each: not _is_norm(each))
    if not _is_norm(norm) or expr.meta.node is None:
        return None
    shortcut = other.compute() if isinstance(other, Expr) else other
    if not is_pending(norm) or not expr.mode.costs_nothing_to_save(shortcut):
        return None
    graph = Subgraph.of([norm, *calls], Pattern([norm, *calls]))
    if graph.pattern.input_count != 2 or graph.pattern.reads_masks:
        return None
    return formula.run(graph, given={id(other): shortcut})


def _is_norm(operand: object) -> bool:
    return is_pending(operand) and operand.func is normalised and operand.users == 1  # type: ignore[attr-defined]
