"""Histograms that cover every scale: a value's bin is the first 13 bits of its float32."""

import numpy as np

BINS = 2**13
_SHIFT = 19
# The finite bins, from the most negative to the most positive, and their edges.
_FINITE = np.arange(255 * 16)
_ORDER = np.concatenate([_FINITE[::-1] + BINS // 2, _FINITE])
_STARTS = (_FINITE.astype(np.uint32) << _SHIFT).view(np.float32).astype(float)
_EDGES = np.concatenate([[-(2.0**128)], -_STARTS[:0:-1], _STARTS, [2.0**128]])


def count(values: np.ndarray) -> np.ndarray:
    """The count in each bin. A bin's width is at most 6% of its value."""
    return np.bincount(values.ravel().view(np.uint32) >> _SHIFT, minlength=BINS)


def quantiles(counts: np.ndarray, shares: list[float]) -> list[float]:
    below = _cumulative(counts)
    bins = np.searchsorted(below, shares).clip(1, len(below) - 1)
    found = [
        np.interp(share, below[end - 1 : end + 1], _EDGES[end - 1 : end + 1])
        for share, end in zip(shares, bins, strict=True)
    ]
    return [0.0 if abs(each) < 1e-37 else float(each) for each in found]


def shares_between(counts: np.ndarray, edges: np.ndarray) -> np.ndarray:
    return np.diff(np.interp(edges, _EDGES, _cumulative(counts)))


def _cumulative(counts: np.ndarray) -> np.ndarray:
    below = np.concatenate([[0], counts[_ORDER].cumsum()])
    return below / max(below[-1], 1)
