"""Cross-entropy of class indices, from logits or from the projection that would make them."""

from nonlin.ops.loss.functions import (
    IDENTITY,
    Head,
    allows_grads_in_forward,
    from_logits,
    from_projection,
)
from nonlin.ops.loss.targets import Targets

__all__ = [
    "IDENTITY",
    "Head",
    "Targets",
    "allows_grads_in_forward",
    "from_logits",
    "from_projection",
]
