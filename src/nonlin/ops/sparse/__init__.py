"""A feed-forward block that skips its inactive units, where the activation is exactly zero.

The first projection is dense. Only the active entries of its output are kept, and the rest of
forward and all of backward work on those.
"""

from nonlin.ops.sparse.hidden import (
    Hidden,
    Weights,
    activated,
    is_large,
    is_plain_linear,
    seems_sparse,
)

__all__ = ["Hidden", "Weights", "activated", "is_large", "is_plain_linear", "seems_sparse"]
