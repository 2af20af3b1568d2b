"""Cross-entropy of class indices, from logits or from the projection that would make them."""

from nonlin.ops.loss.functions import IDENTITY, Head, from_logits, from_projection
from nonlin.ops.loss.targets import Targets

__all__ = ["IDENTITY", "Head", "Targets", "from_logits", "from_projection"]
