"""The tensor sizes, in elements, from which each part of `accelerate` pays. Below them, torch runs.

Intercepting a call costs about one small torch operation, and deferring it about five. A
transformer layer makes about seventy calls, of which a third are deferred.
"""

from enum import Enum, auto

# A module's hidden tensor, for a mode to be opened. Inference saves only time, so it needs more.
TRAINING = 2**17
INFERENCE = 2**19
# INFERENCE is multiplied by this where nonlin has no faster matrix product than torch.
WITHOUT_PRODUCTS = 4
# A call's result, for the call to be deferred.
DEFERRED = 2**16
DEFERRED_IN_INFERENCE = 2**20
# The logits, for a loss to be fused with its head.
LOSS = 2**19
# The input of a BatchNorm or GroupNorm. Fusing one adds about a dozen small operations.
CHANNEL_NORM = 2**20
# A stack of expert weights, for it to be unbound once instead of indexed for each expert.
STACK = 2**16
# Dropout's input. This is low because torch draws its mask one element at a time.
DROPOUT = 2**14
# A GPU's thresholds are this many times higher. Below them an H200 waits for the host, which takes
# 4 ms longer to launch a layer.
GPU_FACTOR = 2**9


class Category(Enum):
    """The kinds of kernel that a report lists with different thresholds."""

    FORMULA = auto()
    DROPOUT = auto()
    CHANNEL_NORM = auto()

    @property
    def min_elements(self) -> int:
        if self is Category.FORMULA:
            return DEFERRED
        return DROPOUT if self is Category.DROPOUT else CHANNEL_NORM


def deferred(grad_enabled: bool) -> int:
    return DEFERRED if grad_enabled else DEFERRED_IN_INFERENCE


def on(is_cpu: bool, threshold: int) -> int:
    """The threshold for the CPU, or for a GPU."""
    return threshold if is_cpu else threshold * GPU_FACTOR
