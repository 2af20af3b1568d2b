"""How evenly attention or a router spreads its weight, and which experts are chosen."""

import inspect
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nonlin.health import remedies
from nonlin.health.findings import Finding, Severity, Thresholds
from nonlin.health.sampling import subsample
from nonlin.health.totals import Totals

_QUERIES, _ROWS = 16, 1024
# With this many selections per expert, one that is never chosen is not just unlucky.
_MIN_DRAWS = 8
# A router has collapsed if one expert gets this share of its weight, or of its tokens.
_NEARLY_ALL = 0.95


@dataclass
class Softmax:
    """The totals of one softmax or, if `is_selection`, of one topk, argmax or max."""

    # Whether its scores come straight from a layer, so that each column is an expert.
    is_router: bool
    is_selection: bool = False
    sums: Totals = field(default_factory=Totals)

    def add_weights(self, weights: Tensor, dim: int) -> None:
        rows = weights.detach().movedim(dim, -1)
        rows = subsample(rows.reshape(-1, rows.shape[-1]), 0, _ROWS).float()
        rows = rows[rows.sum(1) > 0.5]  # Neither NaN nor masked out entirely.
        entropy = float(torch.special.entr(rows).sum()) / math.log(rows.shape[1])
        columns = rows.sum(0).cpu().numpy() if self.is_router else 0
        self.sums.add({"rows": len(rows), "entropy": entropy, "columns": columns})

    def add_choices(self, indices: Tensor, experts: int) -> None:
        counts = indices.flatten().bincount(minlength=experts).cpu().numpy()
        self.sums.add({"rows": indices.numel(), "columns": counts})


@torch.no_grad()
def attention_weights(name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """Recompute the attention weights of a fused torch call, for some or all of its queries."""
    if name == "scaled_dot_product_attention":
        return _scaled_dot_product(*args, **kwargs)
    bound = inspect.signature(func).bind(*args, **kwargs)
    bound.arguments.update(need_weights=True, average_attn_weights=False, training=False)
    return func(*bound.args, **bound.kwargs)[1]


def _scaled_dot_product(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    rows = subsample(torch.arange(query.shape[-2], device=query.device), 0, _QUERIES)
    if enable_gqa:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = (query[..., rows, :] @ key.mT).float() * scale
    if is_causal:
        attn_mask = rows[:, None] >= torch.arange(key.shape[-2], device=key.device)
    elif type(attn_mask) is Tensor:
        attn_mask = attn_mask.expand(*query.shape[:-1], key.shape[-2])[..., rows, :]
    if type(attn_mask) is Tensor:
        is_boolean = attn_mask.dtype == torch.bool
        scores = scores.where(attn_mask, -math.inf) if is_boolean else scores + attn_mask
    return scores.softmax(-1)


def findings(
    sites: Mapping[tuple[str, int], Softmax], thresholds: Thresholds, has_learned: bool
) -> Iterator[Finding]:
    for (name, width), site in sites.items():
        rows, columns = site.sums["rows"], site.sums["columns"]
        if rows < max(thresholds.min_samples, 1):
            continue
        if site.is_selection:
            idle = float(np.mean(columns < rows / width / 100))
            if rows >= _MIN_DRAWS * width and idle >= thresholds.idle_experts:
                evidence = f"{idle * width:.0f} of {width} experts are almost never chosen."
                yield Finding("idle_experts", name, "warning", idle, evidence, remedies.BALANCE)
        elif site.is_router and (share := float(columns.max() / rows)) > _NEARLY_ALL:
            evidence = f"One of its {width} choices gets {share:.0%} of the weight over all inputs."
            yield Finding("softmax_collapse", name, "warning", share, evidence, remedies.BALANCE)
        elif (entropy := site.sums["entropy"] / rows) < thresholds.softmax_entropy:
            evidence = (
                f"Its weight goes to one entry of each row: the entropy is {entropy:.1%} of a "
                "uniform distribution's, so little gradient passes."
            )
            severity: Severity = "info" if has_learned else "warning"
            yield Finding("softmax_collapse", name, severity, entropy, evidence, remedies.SCALE)
