"""Standard normal tensors of a given size, in each arrangement that users pass."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# From a count of elements and a dtype to a function's arguments.
type Inputs = Callable[[int, torch.dtype], list[Any]]

# About 1e5, 1e6 and 1e7 elements, as odd numbers of rows of a prime width.
SMALL, MEDIUM, LARGE = (rows * 1031 for rows in (97, 971, 9701))
IMAGE_BATCH, CHANNELS, IMAGE_WIDTH = 8, 64, 31

# Drawing ten million numbers takes longer than timing a kernel on them, so a pool is repeated.
_POOL_SIZE = 1_000_003


@functools.lru_cache(maxsize=16)
def _pool(seed: int) -> Tensor:
    return torch.randn(_POOL_SIZE, generator=torch.Generator().manual_seed(seed))


def normal(shape: tuple[int, ...], dtype: torch.dtype, seed: int = 0) -> Tensor:
    result = torch.empty(shape, dtype=dtype)
    for piece in result.view(math.prod(shape)).split(_POOL_SIZE):
        piece.copy_(_pool(seed)[: len(piece)])
    return result


def matrix_shape(size: int) -> tuple[int, int]:
    """Rows and width: the odd width above if it fits, or else a transformer's."""
    widths = (width for width in (1031, 768, 1024, 1000, 16) if size % width == 0 and size > width)
    width = next(widths, size)
    return size // width, width


def dense(size: int, dtype: torch.dtype) -> list[Tensor]:
    return [normal(matrix_shape(size), dtype)]


def short_rows(size: int, dtype: torch.dtype) -> list[Tensor]:
    return [normal((max(1, size // 64), 64), dtype)]


def pair(size: int, dtype: torch.dtype) -> list[Tensor]:
    return [normal(matrix_shape(size), dtype, seed) for seed in range(2)]


def packed(size: int, dtype: torch.dtype) -> list[Tensor]:
    """Twice as wide, so that the result has `size` elements."""
    rows, width = matrix_shape(size)
    return [normal((rows, 2 * width), dtype)]


def every_other(size: int, dtype: torch.dtype) -> list[Tensor]:
    return [packed(size, dtype)[0][:, ::2]]


def half_rows(size: int, dtype: torch.dtype) -> list[Tensor]:
    return [packed(size, dtype)[0].chunk(2, -1)[0]]


def transposed(size: int, dtype: torch.dtype) -> list[Tensor]:
    return [dense(size, dtype)[0].T]


def array(size: int, dtype: torch.dtype) -> list[Any]:
    return [dense(size, dtype)[0].numpy()]


def channels_first(size: int, dtype: torch.dtype) -> list[Tensor]:
    """Images, with the height that comes nearest to `size`."""
    height = max(1, round(size / (IMAGE_BATCH * CHANNELS * IMAGE_WIDTH)))
    return [normal((IMAGE_BATCH, CHANNELS, height, IMAGE_WIDTH), dtype)]


def channels_last(size: int, dtype: torch.dtype) -> list[Tensor]:
    return [channels_first(size, dtype)[0].contiguous(memory_format=torch.channels_last)]


def with_vectors(inputs: Inputs, count: int = 1) -> Inputs:
    """The input, then `count` parameters with one value for each index of dimension 1."""

    def make(size: int, dtype: torch.dtype) -> list[Tensor]:
        (x,) = inputs(size, dtype)
        return [x, *(0.5 + normal((x.shape[1],), dtype, 1 + n) / 10 for n in range(count))]

    return make
