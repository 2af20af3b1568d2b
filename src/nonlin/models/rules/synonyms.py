"""Calls that are rewritten as equivalent calls which can be deferred or have a kernel."""

from typing import Any

import torch
from torch import Tensor

from nonlin.activations.catalogue import rectifiers
from nonlin.models import thresholds
from nonlin.models.deferred import Mode, computed
from nonlin.ops import uses_kernel


def type_as(mode: Mode, input: Tensor, other: Tensor) -> Tensor | None:
    """Only the dtype of `other` is needed, so a deferred `other` is not computed."""
    return mode.defer(Tensor.to, (input, other.dtype), {}) if input.device == other.device else None


def var_mean(mode: Mode, input: Tensor, dim: Any = None, *args: Any, **kwargs: Any) -> Any:
    if (variance := mode.defer(torch.var, (input, dim, *args), kwargs)) is None:
        return None
    return variance, mode.defer(torch.mean, (input, dim, True), {})


def prelu(mode: Mode, input: Tensor, weight: Tensor) -> Tensor | None:
    is_large = input.numel() >= thresholds.on(input.is_cpu, thresholds.DEFERRED)
    if not is_large or not uses_kernel(computed(input), weight) or weight.dtype != input.dtype:
        return None
    if weight.numel() != 1 and weight.shape != input.shape[1:2]:
        return None
    mode.report_kernel([], "prelu", "a faster kernel")
    return mode.run(rectifiers.prelu, (input, weight), {}, is_kernel=True)
