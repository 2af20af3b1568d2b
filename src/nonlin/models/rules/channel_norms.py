"""BatchNorm and GroupNorm as statistics and a pointwise call, which fuses with the activation."""

from typing import Any

import torch
from torch import Tensor

from nonlin.models import thresholds
from nonlin.models.deferred import Mode, computed
from nonlin.models.operators import normalised
from nonlin.models.thresholds import Category
from nonlin.ops.linear import are_float32
from nonlin.ops.moments import channel_moments, instance_moments


def batch_norm(
    mode: Mode,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor | None:
    running = running_mean, running_var
    if not _is_supported(input, weight, bias, *running) or not eps > 0:
        return None
    known = [each for each in running if each is not None and not each.requires_grad]
    if len(known) != 2 and not (training and running_mean is running_var is None):
        return None
    x = computed(input)
    if training:
        mean, variance = mode.run(channel_moments, (x, *running, momentum), {})
    else:
        mean, variance = (each.clone() for each in known)  # A later training step may update them.
    return _normalise(mode, x, mean[None], variance[None], weight, bias, eps)


def group_norm(
    mode: Mode,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor | None:
    if not _is_supported(input, weight, bias) or num_groups < 1 or input.shape[1] % num_groups:
        return None
    x = computed(input)
    means, variances = (
        e.unflatten(1, (num_groups, -1)) for e in mode.run(instance_moments, (x,), {})
    )
    mean = means.mean(2, keepdim=True)
    variance = (variances + (means - mean).square()).mean(2, keepdim=True)
    mean, variance = (each.expand_as(means).flatten(1) for each in (mean, variance))
    return _normalise(mode, x, mean, variance, weight, bias, eps)


def _is_supported(input: Any, *vectors: Any) -> bool:
    """Only with gradients: without, torch's norm and an in-place activation are as fast."""
    if not torch.is_grad_enabled() or not isinstance(input, Tensor) or input.ndim < 3:
        return False
    if not input.requires_grad or input.numel() < thresholds.CHANNEL_NORM:
        return False
    x = computed(input)
    return (
        are_float32(x, *vectors)
        and all(each is None or each.shape == x.shape[1:2] for each in vectors)
        and x.shape[2:].numel() > 1
        and (x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last))
    )


def _normalise(
    mode: Mode, x: Tensor, mean: Tensor, variance: Tensor, weight: Any, bias: Any, eps: float
) -> Tensor:
    """Defer the pointwise part. The statistics have the shape (samples or 1, channels)."""
    scale = torch.rsqrt(variance + eps)
    scale = scale if weight is None else scale * weight
    # The kernel saves the shift and torch does not, so copy it in case user code writes to it.
    shift = torch.zeros_like(mean[:1]) if bias is None else bias[None].clone()
    given = x, *[each.view(*each.shape, *[1] * (x.ndim - 2)) for each in (mean, scale, shift)]
    result = mode.defer(normalised, given, {})
    mode.report_kernel([], "norm", "its output is recomputed in backward", Category.CHANNEL_NORM)
    return mode.run(normalised, given, {}) if result is None else result
