"""A feed-forward block that skips its silent units.

The first projection is dense. Of its result, the entries outside the activation's silent range are
kept, and everything after that, in both passes, works on those alone.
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
