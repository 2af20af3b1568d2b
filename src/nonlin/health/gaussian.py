"""Expectations over a standard normal variable, for functions with kinks or jumps anywhere."""

from collections.abc import Callable

import numpy as np
from numpy.polynomial import Legendre

# Lobatto's rule samples a panel's ends, so a jump next to an end is not missed. The ends are moved
# slightly inwards, so that a kink on an edge, as at zero, needs no refinement.
_LEGENDRE = Legendre.basis(8)
_NODES = np.concatenate([[-1], np.sort(_LEGENDRE.deriv().roots().real), [1]])
_WEIGHTS = 1 / (72 * _LEGENDRE(_NODES) ** 2)
_OFFSETS = (1 + _NODES * (1 - 1e-13)) / 2

# Beyond 37 the density underflows. Near zero the panels shrink, for large variances.
_HALF = np.concatenate([np.geomspace(1e-8, 0.25, 14), np.arange(0.5, 8, 0.25), np.arange(8, 38)])
_EDGES = np.concatenate([-_HALF[::-1], [0], _HALF])
_PARTS, _LEVELS, _MOST_PANELS, _TOLERANCE = 8, 10, 20_000, 1e-11
# Panels per evaluation. This bounds memory, since a long formula has many intermediates.
_CHUNK = 2_000

type Integrand = Callable[[np.ndarray], np.ndarray]


def normal_means(functions: Integrand) -> np.ndarray:
    """E[f(z)] for each row that `functions` returns, to about nine digits. NaN if undefined."""
    starts, widths = _EDGES[:-1], np.diff(_EDGES)
    with np.errstate(all="ignore"):
        coarse = _panels(functions, starts, widths)
        size = np.abs(coarse).sum(1, keepdims=True)
        total = np.zeros(len(coarse))
        for _ in range(_LEVELS):
            starts = (starts[:, None] + widths[:, None] * np.arange(_PARTS) / _PARTS).ravel()
            widths = np.repeat(widths / _PARTS, _PARTS)
            fine = _panels(functions, starts, widths)
            error = np.abs(fine.reshape(len(fine), -1, _PARTS).sum(2) - coarse)
            unresolved = np.repeat((error > _TOLERANCE * size).any(0), _PARTS)
            total += fine[:, ~unresolved].sum(1)
            starts, widths, coarse = starts[unresolved], widths[unresolved], fine[:, unresolved]
            if not 0 < len(starts) <= _MOST_PANELS:
                break
        total += coarse.sum(1)
        return np.where((error.sum(1) <= 1e-6 * size[:, 0]) & np.isfinite(total), total, np.nan)


def _panels(functions: Integrand, starts: np.ndarray, widths: np.ndarray) -> np.ndarray:
    points = starts[:, None] + widths[:, None] * _OFFSETS
    pieces = np.split(points, range(_CHUNK, len(points), _CHUNK))
    sums = [(functions(z) * np.exp(-z * z / 2)) @ _WEIGHTS for z in pieces]
    return np.concatenate(sums, 1) * widths / np.sqrt(2 * np.pi)
