"""Why a network does not learn, and what to do about it."""

from nonlin.health.propagation import edge_of_chaos, fixed_point, gain, moments, variance_map

__all__ = ["edge_of_chaos", "fixed_point", "gain", "moments", "variance_map"]
