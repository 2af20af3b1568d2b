"""float32 CPU kernels for a sparse matrix of tokens by hidden units.

`pattern` finds the active entries, `products` multiplies with them, and `costs` decides when that
is faster than a dense product. `scanning` and `multiplying` generate the code.
"""

from nonlin.kernels.sparse.costs import LEAST_WORK, greatest_density
from nonlin.kernels.sparse.pattern import Pattern, find, noise_at, sampled_density
from nonlin.kernels.sparse.products import at_entries, per_token, per_unit

__all__ = [
    "LEAST_WORK",
    "Pattern",
    "at_entries",
    "find",
    "greatest_density",
    "noise_at",
    "per_token",
    "per_unit",
    "sampled_density",
]
