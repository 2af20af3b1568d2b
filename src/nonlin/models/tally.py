"""What a kernel's caller does so that a block can later recompute the result."""

import torch
from torch import Tensor, distributed

from nonlin.models import thresholds

# The large results so far: a block that adds none need not search its saved tensors. Threads share
# the count, and the worst that they can do to each other is cause a search that finds nothing.
count = 0


def noted(result: Tensor) -> Tensor:
    global count
    if result.requires_grad and result.numel() >= thresholds.RECOMPUTE:
        count += 1
    return result


def lasting(parameter: Tensor) -> Tensor:
    """A copy, where sharding may have freed a parameter when a later layer recomputes from it."""
    is_shared = distributed.is_available() and distributed.is_initialized()
    return parameter.clone() if is_shared and torch.is_grad_enabled() else parameter
