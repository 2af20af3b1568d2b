"""Finding the active entries of a matrix: the ones outside the activation's inactive range."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nonlin.formula import Formula
from nonlin.formula.formula import X
from nonlin.formula.graph import Node
from nonlin.kernels.cpu.calling import call
from nonlin.kernels.launcher import launch
from nonlin.kernels.sparse.blocking import MASK_BITS, band_size

_SEEDS = [Node("parameter", value=name) for name in ("first seed", "second seed")]
_NOISE_AT = Formula([X, *_SEEDS], [Node("noise", *_SEEDS, X)])

_SAMPLED_TOKENS = 6
_ELEMENTS_IN_TASK = 2**16


class Pattern(NamedTuple):
    """The positions of the active entries. Their values are a separate tensor, in the same order.

    The units are split into bands. Entries are sorted by band, then by token, then by unit.
    """

    tokens: int
    units: int
    entries: int
    # The first entry of each band and token, and at the end the number of entries.
    starts: Tensor
    # token · units + unit for each entry, padded with zeros. The values are padded too, so that the
    # pointwise kernels that run on them see few distinct lengths.
    positions: Tensor


def sampled_density(matrix: Tensor, low: float, high: float) -> float:
    """The fraction of active entries in a few rows. All leading dimensions count as rows.

    It runs in every large call, right after a matrix product has evicted the caches, so it avoids
    torch operations.
    """
    units = matrix.shape[-1]
    tokens = matrix.numel() // units
    # An odd step avoids sampling the same position of every sequence of even length.
    step = tokens // _SAMPLED_TOKENS | 1
    rows = -(-tokens // step)
    masks, counts = (array("q", bytes(8 * length)) for length in _lengths(rows, units))
    addresses = masks.buffer_info()[0], counts.buffer_info()[0]
    sizes = rows, rows, units, band_size(units), step * units
    call("kernels.sparse.scanning:mark", 1, *sizes, matrix, *addresses, low, high)
    return sum(counts) / (rows * units)


def find(matrix: Tensor, low: float, high: float, density: float) -> tuple[Pattern, Tensor] | None:
    """The pattern and values of the entries outside [low, high], including every NaN.

    Returns None if their fraction exceeds `density`. The matrix must be contiguous.
    """
    tokens, units = matrix.shape
    masks, counts = (matrix.new_zeros(n, dtype=torch.int64) for n in _lengths(tokens, units))
    _scan("mark", matrix, masks, counts, low, high)
    starts = counts.cumsum_(0)
    entries = int(starts[-1])
    if entries > density * matrix.numel():
        return None
    positions = matrix.new_zeros(_padded(entries), dtype=torch.int32)
    values = matrix.new_zeros(len(positions))
    _scan("collect", matrix, masks, starts, positions, values)
    return Pattern(tokens, units, entries, starts, positions), values


def noise_at(pattern: Pattern, seeds: Sequence[float]) -> Tensor:
    """For each entry, the random number that a dense kernel would draw at its position."""
    return launch(_NOISE_AT, (pattern.positions.view(torch.float32), *seeds))[0]


def _lengths(tokens: int, units: int) -> tuple[int, int]:
    """The number of masks, and the number of counts: a zero, then one for each band and token."""
    return tokens * -(-units // MASK_BITS), 1 + tokens * -(-units // band_size(units))


def _scan(kernel: str, matrix: Tensor, *others: Tensor | float) -> None:
    tokens, units = matrix.shape
    step = max(1, _ELEMENTS_IN_TASK // units)
    sizes = step, tokens, units, band_size(units), units
    call(f"kernels.sparse.scanning:{kernel}", -(-tokens // step), *sizes, matrix, *others)


def _padded(entries: int) -> int:
    """The length with padding, which adds at most a sixteenth, or 256 if that is more."""
    step = max(256, 1 << entries.bit_length() >> 5)
    return (entries // step + 1) * step
