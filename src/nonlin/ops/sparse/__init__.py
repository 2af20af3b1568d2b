"""A feed-forward block that skips its silent units, where the activation is exactly zero.

The first projection is dense. Only the entries of its output outside the activation's silent range
are kept, and the rest of forward and all of backward work on those.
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
