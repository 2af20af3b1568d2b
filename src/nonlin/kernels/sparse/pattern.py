"""Finding the entries of a matrix that lie outside a silent range."""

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

_SEEDS = [Node("parameter", value=name) for name in ("first seed", "second seed")]
_NOISE_AT = Formula([X, *_SEEDS], [Node("noise", *_SEEDS, X)])

# The units whose activity one 64-bit mask records.
WORD = 64
# A panel of this many units takes a quarter of the second-level cache of a small core.
_BAND = 512
_SAMPLED_TOKENS = 6
_ELEMENTS_IN_TASK = 2**16


class Pattern(NamedTuple):
    """Where the active entries are. Their values are kept apart, in the order of `positions`.

    The units are cut into bands. Entries are sorted by band, then by token, then by unit.
    """

    tokens: int
    units: int
    entries: int
    # The first entry of each band and token, and at the end the number of entries.
    starts: Tensor
    # token · units + unit for each entry, and then zeros. Values are padded likewise, so that the
    # pointwise kernels that run on them meet few different lengths.
    positions: Tensor


def band_of(units: int) -> int:
    """The units in a band: a whole number of masks, and about as many in the last band."""
    bands = -(-units // _BAND)
    return -(-units // (bands * WORD)) * WORD


def sampled_density(matrix: Tensor, low: float, high: float) -> float:
    """The share of active entries in a few rows. Any leading dimensions count as rows.

    Every large call pays for this, with caches that a matrix product has just emptied, so it
    keeps clear of torch's operations.
    """
    units = matrix.shape[-1]
    tokens = matrix.numel() // units
    # An odd step does not keep meeting the same place in sequences of an even length.
    step = tokens // _SAMPLED_TOKENS | 1
    rows = -(-tokens // step)
    masks, counts = (array("q", bytes(8 * length)) for length in _lengths(rows, units))
    addresses = masks.buffer_info()[0], counts.buffer_info()[0]
    sizes = rows, rows, units, band_of(units), step * units
    call("kernels.sparse.scanning:mark", 1, *sizes, matrix, *addresses, low, high)
    return sum(counts) / (rows * units)


def find(matrix: Tensor, low: float, high: float, density: float) -> tuple[Pattern, Tensor] | None:
    """The pattern and values of what is not from `low` to `high`, which includes every NaN.

    None if that is more than `density` of the matrix, which must be contiguous.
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
    """For each entry, the random number that a kernel over the whole matrix draws there."""
    return launch(_NOISE_AT, (pattern.positions.view(torch.float32), *seeds))[0]


def _lengths(tokens: int, units: int) -> tuple[int, int]:
    """The number of masks, and that of counts: a zero, then one for each band and token."""
    return tokens * -(-units // WORD), 1 + tokens * -(-units // band_of(units))


def _scan(kernel: str, matrix: Tensor, *others: Tensor | float) -> None:
    tokens, units = matrix.shape
    step = max(1, _ELEMENTS_IN_TASK // units)
    sizes = step, tokens, units, band_of(units), units
    call(f"kernels.sparse.scanning:{kernel}", -(-tokens // step), *sizes, matrix, *others)


def _padded(entries: int) -> int:
    """At most a sixteenth more, or 256."""
    step = max(256, 1 << entries.bit_length() >> 5)
    return (entries // step + 1) * step
