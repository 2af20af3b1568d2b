"""Sampling an activation's input: each unit's largest value, and a subset of the rows."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

SAMPLE_ELEMENTS = 2**15
_MIN_ROWS, _POSITIONS = 32, 16
# The positions of one image are correlated, so it counts as at most this many samples.
_SAMPLES_PER_IMAGE = 4


class Sample(NamedTuple):
    # These have the shape (rows, positions, units). Rows differ only by their data: they are
    # tokens, or whole images at the same few positions.
    x: Tensor
    parameters: list[Tensor]
    # Each unit's largest value in the first half of the rows, and in the second.
    maxima: Tensor
    # How many values each unit had, and how many independent samples those count as.
    count: int  # type: ignore[assignment]
    effective_count: int


def take(x: Tensor, parameters: Sequence[Any], dim: int, keep: Tensor | None) -> Sample | None:
    """Sample x. `dim` has the units, and the mask `keep` has the shape of the other dimensions."""
    x = x.detach()
    count = x.numel() // x.shape[dim]
    is_image = dim == 1 and x.ndim > 2 and keep is None
    kept = None if keep is None else keep.flatten().nonzero()[:, 0].to(x.device)
    if kept is not None and not (count := len(kept)):
        return None

    def rows(tensor: Tensor) -> Tensor:
        if is_image:
            flat = tensor.flatten(2)
            chosen = subsample(subsample(flat, 2, _POSITIONS), 0, _rows_of(_POSITIONS * x.shape[1]))
            return chosen.transpose(1, 2)
        return subsample(tensor, 0, _rows_of(x.shape[dim]))[:, None]

    def arranged(tensor: Tensor) -> Tensor:
        if is_image:
            return tensor
        flat = tensor.movedim(dim, -1).reshape(-1, x.shape[dim])
        return flat if kept is None else flat.index_select(0, kept)

    values = arranged(x)
    by_row = values.flatten(2).amax(2) if is_image else values
    maxima = torch.stack([half.amax(0) for half in by_row.chunk(2)])
    expanded = [torch.as_tensor(each, device=x.device).detach().expand_as(x) for each in parameters]
    effective_count = min(count, _SAMPLES_PER_IMAGE * len(x)) if is_image else count
    copies = [_copy(rows(each)) for each in (values, *map(arranged, expanded))]
    return Sample(copies[0], copies[1:], _copy(maxima), count, effective_count)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)


def _rows_of(width: int) -> int:
    return max(_MIN_ROWS, SAMPLE_ELEMENTS // width)


def subsample(tensor: Tensor, dim: int, limit: int) -> Tensor:
    """At most `limit` slices along `dim`, evenly spread."""
    length = tensor.shape[dim]
    if length <= limit:
        return tensor
    return tensor.index_select(dim, _scattered(length, limit).to(tensor.device))


@functools.lru_cache(maxsize=64)
def _scattered(length: int, count: int) -> Tensor:
    """One index from each of `count` equal ranges, at golden-ratio offsets to avoid aliasing."""
    steps = torch.arange(count, dtype=torch.float64, device="cpu")
    offsets = (steps * (math.sqrt(5) - 1) / 2 + 0.5) % 1
    return ((steps + offsets) * (length / count)).long()
