"""When deferred calls have to run, and running one."""

from torch import Tensor

from nonlin.models.deferred import Expr
from nonlin.models.rules import FUSIONS
from nonlin.models.rules.projection import is_residual
from nonlin.models.views import behind
from nonlin.ops import guard

# These bound the size of a kernel, and how long a deferred call keeps its inputs alive.
_DEEPEST, _MOST_PROJECTIONS = 24, 2


def evaluate(expr: Expr) -> Tensor:
    if expr.depth > 1:
        # A value that the user's code can still reach may get a hook, so it needs its own node.
        for earlier in [each for each in expr.graph()[:-1] if each.deferred() is not None]:
            earlier.compute()
    for rule in FUSIONS:
        if (result := rule(expr)) is not None:
            return expr.finish(result)
    return expr.finish(expr.replay())


def require_unchanged(expr: Expr) -> None:
    for call in expr.graph():
        for tensor, version in call.versions:
            if guard.version(tensor) != version:
                raise RuntimeError(
                    "Another thread or a C++ extension has written to a tensor that a call which "
                    "nonlin.accelerate had deferred was still to read. Give the writer a clone."
                )


def cannot_wait_for(expr: Expr) -> list[Expr]:
    """Which of the calls before a new one are to run now."""
    if (is_deep := expr.depth > _DEEPEST) or expr.meta.jumps:
        return [
            e for e in expr.operands if type(e) is Expr and (is_deep or not e.meta.is_projection)
        ]
    if expr.projections > (0 if expr.meta.reduces else _MOST_PROJECTIONS):  # A block has ended.
        earlier = expr.graph()[:-1]
        last = [each for each in earlier if each.meta.is_projection][-1:]
        sums = [
            e for e in earlier if is_residual(e) and any(behind(o) is last[0] for o in e.operands)
        ]
        return sums[:1] or last
    return []
