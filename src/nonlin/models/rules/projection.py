"""A linear layer as nonlin's own matrix product, fused with the formula before or after it."""

import itertools
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor

from nonlin import internals
from nonlin.formula import Formula
from nonlin.formula.formula import UP, X
from nonlin.models.deferred import Expr, Mode, computed, identity, is_pending, spec_of
from nonlin.models.rules import dropout, formula
from nonlin.models.subgraph import Subgraph, largest_subgraph
from nonlin.models.views import skip_views
from nonlin.ops import linear
from nonlin.ops.linear import Applied, Projection
from nonlin.ops.observing import is_observed

REASON = "nonlin's own matrix product"
_SUM = Formula([X, UP], [X + UP])
_SUMS = {torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__radd__, Tensor.__iadd__}


def fuse(expr: Expr) -> Tensor | None:
    """down(formula(first(x), up(x))) + residual, or any part of that which has a projection."""
    if not expr.projections:
        return None
    block: Projection | Applied | None
    if expr.meta.is_projection:
        block = _projection(expr, takes_formula=True) if _can_project(expr) else None
    elif _needs_grad(expr):  # The projection's result must be saved, and needs its own grad_fn.
        return None
    else:
        block = _with_residual(expr) if is_residual(expr) else _applied(expr, needs_projection=True)
    if block is None:
        return None
    with expr.mode.recomputing(list(linear.tensors_of(block))):
        result = linear.evaluate(block)
    shape = expr.meta.result.shape
    return result if result.shape == shape else internals.unsafe_view(result, shape)


def has_pending_product(expr: Expr) -> bool:
    """Whether the call depends on a pending projection that nonlin's product would compute."""
    calls = expr.graph() if expr.projections else ()
    return any(call.meta.is_projection and _can_project(call) for call in calls)


def replace_linear(mode: Mode, *args: Any, **kwargs: Any) -> Tensor | None:
    """Defer `F.linear`. One that is too small to defer may still gain from nonlin's product."""
    result = mode.defer(F.linear, args, kwargs)
    if result is None and len(args) + len(kwargs) > 1 and kwargs.keys() <= {"bias"}:
        return _run_linear(mode, *args, **kwargs)
    return result


def replace_addmm(mode: Mode, input: Tensor, *factors: Tensor, **others: Any) -> Tensor | None:
    """Replaces `torch.addmm`, which GPT-2's Conv1D calls with a transposed weight."""
    if others or len(factors) != 2 or not all(getattr(each, "ndim", 0) == 2 for each in factors):
        return None
    return _with_matrix(mode, factors[0], factors[1], computed(input))


def replace_matmul(mode: Mode, *factors: Any, **others: Any) -> Tensor | None:
    if others or len(factors) != 2 or not all(isinstance(each, Tensor) for each in factors):
        return None
    is_projection = factors[0].ndim >= factors[1].ndim == 2 and factors[0].is_contiguous()
    return _with_matrix(mode, factors[0], factors[1], None) if is_projection else None


def _with_matrix(mode: Mode, x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor | None:
    if x.dtype is not torch.float32 or not linear.are_float32(matrix := computed(matrix)):
        return None
    is_supported = linear.can_project(x.shape, weight := matrix.T, bias)
    return replace_linear(mode, x, weight, bias) if is_supported else None


def _run_linear(mode: Mode, input: Any, weight: Any, bias: Any = None) -> Tensor | None:
    if (block := linear.projection_of(input, weight, bias)) is None:
        return None
    mode.report_kernel([], "linear", REASON)
    with mode.recomputing([input]):
        return linear.evaluate(block)


def is_sum(expr: Expr) -> bool:
    """Whether the call adds two tensors of the same shape and dtype."""
    if (
        expr.func not in _SUMS
        or len(expr.arguments) != 2
        or len(expr.operands) != 2
        or expr.writes_real_tensor
    ):
        return False
    return [spec_of(each)[:2] for each in expr.operands] == [expr.meta.result[:2]] * 2


def is_residual(expr: Expr) -> bool:
    return is_sum(expr) and expr.meta.result.is_contiguous


def _needs_grad(expr: Expr) -> bool:
    return expr.state.grad_enabled and expr.meta.result.requires_grad


def _can_project(expr: Expr) -> bool:
    is_float32 = expr.meta.result.dtype is torch.float32
    return is_float32 and linear.can_project(spec_of(expr.arguments[0]).shape, *expr.values(1))


def _projection(expr: Expr, takes_formula: bool) -> Projection | None:
    """Describe a pending `F.linear`. With `takes_formula`, include the formula of its input."""
    input = expr.arguments[0]
    is_own = takes_formula and is_pending(input) and input.users == 1
    is_own = is_own and _needs_grad(input) == _needs_grad(expr)
    hidden: Any = _applied(skip_views(input)) if is_own else None
    if hidden is None:
        hidden = input.compute() if type(input) is Expr else input
        if not linear.are_float32(hidden):
            return None
    expr.mode.report_kernel([expr], "linear", REASON)
    return Projection(hidden, *expr.values(1))


def _is_unshared_projection(operand: Any, uses: int) -> TypeGuard[Expr]:
    """Whether this is a projection, or a view of one, whose result nothing else will need."""
    return (
        is_pending(operand)
        and skip_views(operand).func is F.linear
        and operand.users == uses
        and not _needs_grad(operand)
    )


def _reshaped_projection(leaf: Expr) -> Projection | None:
    block: Any = _projection(skip_views(leaf), takes_formula=False)
    if block is None or block.shape == (shape := leaf.meta.result.shape):
        return block
    return block._replace(input=block.input.reshape(*shape[:-1], -1))


def _with_residual(expr: Expr) -> Applied | None:
    """Describe projection + residual, with the sum as the product's epilogue."""
    last, other = sorted(expr.operands, key=lambda each: not _is_unshared_projection(each, 1))
    if not _is_unshared_projection(last, 1) or not _can_project(skip_views(last)):
        return None
    residual = other.compute() if type(other) is Expr else other
    if not linear.fits_epilogue(_SUM, [residual], residual.shape):
        return None
    block = _projection(skip_views(last), takes_formula=True)
    return block and Applied(_SUM, (block, residual))


def _applied(expr: Expr, needs_projection: bool = False) -> Applied | None:
    """Describe the formula that ends in `expr`, with unshared projections left uncomputed."""
    graph = None if expr.meta.node is None or expr.meta.is_view else largest_subgraph(expr)
    if graph is None:
        return None
    uses = zip(graph.leaves, graph.pattern.uses, strict=True)
    large = itertools.islice(uses, graph.pattern.input_count)
    unshared = [
        e
        for e, use in large
        if _is_unshared_projection(e, use.times) and _can_project(skip_views(e))
    ]
    if (needs_projection and not unshared) or not _can_be_epilogue(graph):
        return None
    blocks = {id(each): _reshaped_projection(each) for each in unshared}
    values = graph.values(blocks)
    if not linear.fits_epilogue(graph.pattern.formula, values, expr.meta.result.shape):
        return None
    formula.report_kernel(graph, values)
    fused, extra = (
        dropout.with_dropout(graph) if expr.meta.is_random else (graph.pattern.formula, [])
    )
    return Applied(fused, (*values, *extra))


def _can_be_epilogue(graph: Subgraph) -> bool:
    """Whether a product can apply the formula. In training, the formula must save its inputs."""
    root, pattern = graph.calls[-1], graph.pattern
    result, operands = root.meta.result, [identity(e) for c in graph.calls for e in c.operands]
    return (
        not (root.writes_real_tensor or pattern.formula.reduces or is_observed())
        and (result.dtype is torch.float32 and result.is_contiguous)
        and pattern.saves_inputs == pattern.needs_grad
        and all(spec_of(each).dtype is torch.float32 for each in graph.leaves)
        and all(call.users == operands.count(id(call)) for call in graph.calls[:-1])
        and formula.can_fuse(graph)
    )
