"""Attention with dropout, as torch computes it on the CPU, but without saving a mask.

With dropout, torch has no fused attention for the CPU, and runs these same steps.
"""

import torch
from torch import Tensor

from nonlin import internals
from nonlin.activations.random import dropout
from nonlin.models import thresholds
from nonlin.models.deferred import Mode, computed
from nonlin.models.thresholds import Category
from nonlin.ops import uses_kernel


def replace(
    mode: Mode,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """Replaces `scaled_dot_product_attention`."""
    if not (mode.dropout and isinstance(dropout_p, float) and 0 < dropout_p < 1):
        return None
    query, key, value, attn_mask = map(computed, (query, key, value, attn_mask))
    if not _are_plain(query, key, value):
        return None
    if query.shape[:-1].numel() * key.shape[-2] < thresholds.DROPOUT:
        return None
    if attn_mask is not None and (is_causal or not _is_plain_mask(attn_mask)):
        return None
    mode.report_kernel([], "dropout", "attention that saves no mask", Category.DROPOUT)
    arguments = query, key, value, attn_mask, dropout_p, is_causal, scale
    return mode.run(_attention, arguments, {}, is_kernel=True)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    if is_causal:
        attn_mask = query.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril()
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    if attn_mask is not None:
        is_boolean = attn_mask.dtype == torch.bool
        scores += torch.where(attn_mask, 0.0, -torch.inf) if is_boolean else attn_mask
    weights = internals.safe_softmax(scores, -1)
    del scores
    return dropout(weights, dropout_p) @ value


def _are_plain(*tensors: Tensor) -> bool:
    batch = tensors[0].shape[:-2] if uses_kernel(*tensors) else None
    return bool(batch) and all(
        each.is_cpu
        and each.dtype == torch.float32
        and each.shape[:-2] == batch
        and each.numel()
        and not torch.is_autocast_enabled("cpu")
        for each in tensors
    )


def _is_plain_mask(mask: Tensor) -> bool:
    return type(mask) is Tensor and mask.dtype in (torch.bool, torch.float32)
