"""CPU kernels for a matrix of tokens by hidden units in which few entries matter.

`pattern` finds those entries, `products` multiplies with them, and `costs` says when that gains.
The code that they run is built by `scanning` and `multiplying`. All is float32.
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
