"""What a kernel's caller does so that a block can later recompute the result."""

from torch import Tensor

from nonlin.models import thresholds

# The large results so far: a block that adds none need not search its saved tensors. Threads share
# the count, and the worst that they can do to each other is cause a search that finds nothing.
count = 0


def noted(result: Tensor) -> Tensor:
    global count
    if result.requires_grad and result.numel() >= thresholds.RECOMPUTE:
        count += 1
    return result
