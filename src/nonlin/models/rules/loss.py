"""A projection, pointwise steps, views and cross-entropy as one loss that stores no logits."""

import functools
from typing import Any

import torch
from torch import Tensor

from nonlin import internals
from nonlin.activations.losses import kernels_support, loss_dtype
from nonlin.formula import Formula
from nonlin.models import logits, patches, thresholds
from nonlin.models.deferred import Deferred, Expr, Mode, is_pending
from nonlin.models.history import History, Placeholder, RecordedCall
from nonlin.models.pattern import Pattern
from nonlin.models.subgraph import Subgraph
from nonlin.ops import loss, uses_kernel
from nonlin.ops.guard import direct_apply, is_plain_weight


def replace(
    mode: Mode,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    """Replaces `F.cross_entropy` on deferred logits."""
    if type(input) is not Deferred or (size_average, reduce) != (None, None) or not uses_kernel():
        return None
    expr = input.nonlin_expr
    targets = loss.Targets(target, weight, ignore_index, reduction, label_smoothing)
    chain = (
        logits.chain_of(expr)
        if is_pending(expr) and expr.state.grad_mode == mode.state.grad_mode
        else None
    )
    if chain is None or input.numel() < thresholds.on(input.is_cpu, thresholds.LOSS):
        return None
    dtype, found = loss_dtype(input.dtype, input.device, weight), logits.tokens_of(chain)
    if dtype is None or found is None or found[1] != 1 or not input.is_floating_point():
        return None
    head, tokens = chain[0], found[0].squeeze(1)
    logits.snapshot_inputs(expr)
    mode.refresh()
    x, *weights = head.values()
    formula, parameters = _formula(chain)
    if not is_plain_weight(weights[0]) or not kernels_support(
        tokens.shape, weights[0], parameters, targets
    ):
        return None

    mode.report_kernel(chain[:1], "linear_cross_entropy", "the logits are computed only if read")
    rows = x.reshape(-1, x.shape[-1])
    if tokens.numel() != len(rows) or not tokens.is_contiguous() or _moves_rows(chain):
        rows = rows.index_select(0, tokens.flatten())
    bias = weights[1] if weights[1:] else None
    product = head.meta.result.dtype
    result = loss.from_projection(rows, weights[0], bias, formula, parameters, targets, product)
    return _with_path_through_logits(result, chain, targets).to(dtype)


def _moves_rows(chain: list[Expr]) -> bool:
    return any(call.meta.is_view and not call.meta.result.is_contiguous for call in chain)


def _formula(chain: list[Expr]) -> tuple[Formula, list[Any]]:
    """The formula from the projection's result to the logits, and its parameters."""
    if not chain[1:]:
        return loss.IDENTITY, []
    graph = Subgraph.of(chain[1:], Pattern(chain[1:], chain[0].meta.result.shape))
    return _cached(graph.pattern.formula), [*graph.leaves[1:], *graph.numbers]


@functools.lru_cache(maxsize=32)
def _cached(formula: Formula) -> Formula:
    """Keep the formula alive, since its kernels are freed with it."""
    return formula


def _with_path_through_logits(result: Tensor, chain: list[Expr], targets: loss.Targets) -> Tensor:
    """Also connect the loss to the skipped logits, on which user code may still register hooks."""
    first, *later = [call for call in chain if call.is_reachable]
    first.has_loss = True
    # A view has to stay a view of its base, so it cannot have a placeholder.
    views = [call for call in later if call.meta.is_view and call.meta.offset is not None]
    calls = [c for c in (first, *later) if c.meta.result.requires_grad and c not in views]
    if not calls or not result.requires_grad:
        return result
    chain[-1].refresh()
    previous = None
    for call in calls:
        call.placeholder = call.placeholder or Placeholder(
            call.meta.result, _history(call.call, call, previous)
        )
        previous = call
    dense = RecordedCall(_in_torch, [chain[-1].call, targets.copied()], (), False, chain[-1].state)
    history = _history(dense, chain[-1], previous)
    return _record(
        ([call.placeholder for call in calls], [c.deferred for c in views], history),
        result,
        *history.inputs,
    )


def _history(call: RecordedCall | None, last: Expr, previous: Expr | None) -> History:
    if previous is None or previous.placeholder is None:
        return History(call, [*last.leaves.values()])
    others = [each for key, each in last.leaves.items() if key not in previous.leaves]
    return History(call, [previous.placeholder.tensor, *others], previous.call)


def _in_torch(logits: Tensor, targets: loss.Targets) -> Tensor:
    return targets.in_torch(logits.float())


class ThroughLogits(torch.autograd.Function):
    """Sends the gradient to the fused loss, or through the logits if user code watches theirs."""

    @staticmethod
    def forward(ctx: Any, non_tensors: Any, fused: Tensor, *logits_and_others: Tensor) -> Tensor:
        ctx.placeholders, ctx.views, ctx.history = non_tensors
        ctx.set_materialize_grads(False)
        return fused.clone()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        placeholders, history, needs_input_grad = (
            ctx.placeholders,
            ctx.history,
            ctx.needs_input_grad[2:],
        )
        # A loss that the user keeps must not keep a weight's snapshot alive.
        if not internals.keeps_graph():
            ctx.placeholders, ctx.history = [], None
        if any(type(each()) is Tensor and patches.has_hooks(each()) for each in ctx.views):
            raise RuntimeError(
                "A fused loss was computed without this view of the logits, so it gets no gradient."
                " Add the hook before the loss, or to the logits that the model returns."
            )
        if grad_output is None or not any(
            placeholder.grad_is_observed for placeholder in placeholders
        ):
            return None, grad_output, *[None] * len(needs_input_grad)
        return None, None, *history.gradients(needs_input_grad, grad_output)


_record: Any = direct_apply(ThroughLogits)
