"""Deferred logits, which may stay deferred after the model returns, until a loss uses them."""

import torch
from torch import Tensor

from nonlin.models import snapshots
from nonlin.models.deferred import Expr, is_pending, spec_of
from nonlin.models.meta import TensorSpec


def chain_of(expr: Expr) -> list[Expr] | None:
    """A projection and the pointwise calls and views from it to `expr`, or else None."""
    chain = [expr]
    for call in chain:
        if call.meta.is_projection:
            continue
        if call.meta.node is None or call.meta.reduces or call.meta.is_random:
            return None
        for each in call.operands:
            if is_pending(each):
                chain += [each] * (each not in chain)
            elif not spec_of(each).is_vector:
                return None
    chain.sort(key=lambda call: call.serial)
    projections = [call for call in chain if call.meta.is_projection]
    return chain if projections == chain[:1] else None


def is_head(shape: tuple[int, ...]) -> bool:
    """Whether a weight of this shape expands more than a feed-forward layer does."""
    return len(shape) == 2 and shape[0] > min(max(4 * shape[1], 999), max(shape[1], 2**14))


def are_logits(expr: Expr) -> bool:
    chain = chain_of(expr)
    return chain is not None and is_head(spec_of(chain[0].arguments[1]).shape)


def snapshot_inputs(expr: Expr) -> None:
    """Replace the chain's inputs by snapshots, so that an optimiser step cannot change them."""
    for call in chain_of(expr) or ():
        for index, each in enumerate(call.arguments):
            if isinstance(each, Expr | Tensor) and (
                call.meta.is_projection or not is_pending(each)
            ):
                with call.state.restored():
                    tensor = each.compute() if isinstance(each, Expr) else each
                    is_private = isinstance(each, Expr) and each.is_private and each.users == 1
                    is_weight = call.meta.is_projection and index == 1
                    call.arguments[index] = snapshots.take(tensor, is_private, is_weight)
        call.operands = [each for each in call.arguments if isinstance(each, Expr | Tensor)]
        call.versions = ()
        # The saved-tensor hooks may no longer be valid when the call runs.
        call.state = call.state._replace(hooks=None)


def tokens_of(chain: list[Expr]) -> tuple[Tensor, int] | None:
    """The projection's row index for each row of the chain's result, and the class dimension.

    The indices have the result's shape, with size 1 in the class dimension. Returns None if a view
    has mixed the classes with the rows, or sliced them.
    """
    *rows, classes = chain[0].meta.result.shape
    indices = torch.arange(
        chain[0].meta.result.numel // classes, device=chain[0].meta.result.device
    )
    found = {chain[0]: (indices.view(*rows, 1), len(rows))}
    for call in chain[1:]:
        sources = [found[each] for each in call.operands if is_pending(each)]
        indices, dim = sources[0]
        has_vector = any(not is_pending(e) and spec_of(e).numel > 1 for e in call.operands)
        if any(each[0] is not indices for each in sources) or (
            has_vector and dim != indices.ndim - 1
        ):
            return None
        if call.meta.is_view:
            if (moved := _through_view(indices, dim, call, classes)) is None:
                return None
            indices, dim = moved
        found[call] = indices, dim
    return found[chain[-1]]


def _through_view(indices: Tensor, dim: int, view: Expr, classes: int) -> tuple[Tensor, int] | None:
    """Apply a view of the logits to their row indices."""
    base, result, offset = spec_of(view.arguments[0]), view.meta.result, view.meta.offset
    if offset is None:  # A copy, with the elements in the same order.
        is_last = dim == indices.ndim - 1 and result.shape[-1:] == (classes,)
        return (indices.reshape(*result.shape[:-1], 1), len(result.shape) - 1) if is_last else None
    source, target = _without_classes(base, classes), _without_classes(result, classes)
    if source is None or target is None or source[2] != dim or offset % classes:
        return None
    memory = indices.new_empty(1 + sum((n - 1) * step for n, step in zip(*source[:2], strict=True)))
    memory.as_strided(*source[:2]).copy_(indices)
    return memory.as_strided(*target[:2], offset // classes), target[2]


def _without_classes(spec: TensorSpec, classes: int) -> tuple[list[int], list[int], int] | None:
    """The shape and strides if each row were one element, and the class dimension."""
    pairs = list(zip(spec.shape, spec.strides, strict=True))
    if (classes, 1) not in pairs:
        return None
    dim = pairs.index((classes, 1))
    pairs[dim] = 1, 0
    if any(length > 1 and stride % classes for length, stride in pairs):
        return None
    return [length for length, _ in pairs], [stride // classes for _, stride in pairs], dim
