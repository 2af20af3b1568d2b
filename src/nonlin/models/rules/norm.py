"""`F.layer_norm` on its own: nonlin's kernel for it makes fewer passes than a derived one."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nonlin.activations.norms import layer_norm
from nonlin.models import thresholds
from nonlin.models.deferred import Expr, Mode
from nonlin.models.operators import call_with
from nonlin.models.subgraph import largest_subgraph
from nonlin.ops.guard import needs_grad


def replace(mode: Mode, input: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    """Defer the norm. A permuted channels-first image is made contiguous first, as torch does."""
    is_image = input.ndim == 4 and input.stride(-1) != 1 and needs_grad([input])
    if is_image and input.numel() >= thresholds.on(input.is_cpu, thresholds.CHANNEL_NORM):
        input = mode.run(Tensor.contiguous, (input,), {})
    return mode.defer(F.layer_norm, (input, *args), kwargs)


def fuse(expr: Expr) -> Tensor | None:
    if expr.func not in (F.layer_norm, torch.layer_norm) or not expr.meta.has_kernel:
        return None
    # After a cast, leave both to `formula.fuse`: its one kernel saves the narrower tensor.
    graph = largest_subgraph(expr) if expr.depth > 1 else None
    if graph is not None and any(call.meta.is_cast for call in graph.calls):
        return None
    expr.mode.report_kernel([expr], "layer_norm", "its output is recomputed in backward")
    values = expr.values()
    with expr.running_kernel(values):
        return call_with(layer_norm, values, expr.names)
