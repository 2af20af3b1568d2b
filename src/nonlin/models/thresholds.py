"""The fewest elements from which each part of `accelerate` gains. Below them, torch's code runs.

Following a call costs about as much as a small operation of torch's, and deferring one five times
that. A transformer's layer makes about seventy calls, of which it defers a third.
"""

# A module's hidden tensor, from which its calls are followed. In inference only time is gained.
TRAINING = 2**17
INFERENCE = 2**19
# Where nonlin has no faster matrix product, inference gains only from this many times as much.
WITHOUT_PRODUCTS = 4
# The result of a call that is deferred.
DEFERRED = 2**16
DEFERRED_IN_INFERENCE = 2**20
# The logits of a loss that is fused with its head.
LOSS = 2**19
# The input of a BatchNorm or a GroupNorm, which takes a dozen small operations more.
CHANNEL_NORM = 2**20
# The stacked weights of experts, which are taken apart once.
STACK = 2**16
# torch draws its mask one element at a time.
DROPOUT = 2**14
# Below this many times as much, an H200 waits for the host: a layer takes it 4 ms more to launch.
GPU_FACTOR = 2**9


def deferred(grad_enabled: bool) -> int:
    return DEFERRED if grad_enabled else DEFERRED_IN_INFERENCE


def on(is_cpu: bool, threshold: int) -> int:
    return threshold if is_cpu else threshold * GPU_FACTOR
