"""Computing a deferred call, and the limits on how long calls stay deferred."""

from torch import Tensor

from nonlin.models.deferred import Expr
from nonlin.models.rules import FUSIONS
from nonlin.models.rules.projection import is_residual
from nonlin.models.views import skip_views
from nonlin.ops import guard

# These bound the size of a kernel, and how long a deferred call keeps its inputs alive.
_MAX_DEPTH, _MAX_PROJECTIONS = 24, 2


def evaluate(expr: Expr) -> Tensor:
    """Compute a pending call with the first rule in `FUSIONS` that applies, or else unfused."""
    if expr.depth > 1:
        # An intermediate that user code still holds may get a hook, so it needs its own grad_fn.
        for earlier in [each for each in expr.graph()[:-1] if each.deferred() is not None]:
            earlier.compute()
    for rule in FUSIONS:
        if (result := rule(expr)) is not None:
            return expr.finish(result)
    return expr.finish(expr.replay())


def require_unchanged(expr: Expr) -> None:
    """Raise if an input of these pending calls has been written to since it was deferred."""
    for call in expr.graph():
        for tensor, version in call.versions:
            if guard.version(tensor) != version:
                raise RuntimeError(
                    "Another thread or a C++ extension wrote to the input of a call that "
                    "nonlin.accelerate had deferred, before that call ran. Give the writer a clone."
                )


def calls_to_compute_now(expr: Expr) -> list[Expr]:
    """The earlier calls that must be computed before `expr` is deferred."""
    if (is_deep := expr.depth > _MAX_DEPTH) or expr.meta.is_discontinuous:
        return [
            e for e in expr.operands if type(e) is Expr and (is_deep or not e.meta.is_projection)
        ]
    # The previous block has ended.
    if expr.projections > (0 if expr.meta.reduces else _MAX_PROJECTIONS):
        earlier = expr.graph()[:-1]
        last = [each for each in earlier if each.meta.is_projection][-1:]
        sums = [
            e
            for e in earlier
            if is_residual(e) and any(skip_views(o) is last[0] for o in e.operands)
        ]
        return sums[:1] or last
    return []
