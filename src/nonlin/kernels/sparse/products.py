"""Three matrix products, each of which computes one of S, A and W from the other two.

S is sparse (tokens by units). A (tokens by features) and W (units by features) are dense. W may be
contiguous or transposed, and no copy of it outlives a call. One thread computes each sum in a fixed
order, so the result does not depend on the number of threads.
"""

import torch
from torch import Tensor

from nonlin.kernels.cpu.calling import call, target
from nonlin.kernels.sparse.blocking import band_size, panel_width
from nonlin.kernels.sparse.pattern import Pattern


def per_token(
    pattern: Pattern, values: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    """S W + bias."""
    shape = pattern.tokens, weight.shape[1]
    result = values.new_zeros(shape) if bias is None else values.new_empty(shape).copy_(bias)
    _multiply("per_token", pattern, values, result, weight)
    return result


def at_entries(pattern: Pattern, rows: Tensor, weight: Tensor) -> Tensor:
    """A Wᵀ, only at the pattern's entries."""
    result = rows.new_zeros(len(pattern.positions))
    _multiply("at_entries", pattern, result, rows, weight)
    return result


def per_unit(pattern: Pattern, values: Tensor, rows: Tensor, transposed: bool = False) -> Tensor:
    """Sᵀ A. With `transposed`, the result is the transpose of a contiguous tensor."""
    shape = pattern.units, rows.shape[1]
    result = rows.new_empty(shape[::-1]).T if transposed else rows.new_empty(shape)
    _multiply("per_unit", pattern, values, rows, result)
    return result


def _multiply(kernel: str, pattern: Pattern, values: Tensor, rows: Tensor, weight: Tensor) -> None:
    tokens, units, _, starts, positions = pattern
    features, band = weight.shape[1], band_size(units)
    length, segments = positions.numel(), tokens * -(-units // band)
    found = [(each.shape, each.dtype) for each in (starts, positions, values, rows, weight)]
    expected: list[object] = [((segments + 1,), torch.int64), ((length,), torch.int32)]
    expected += [(s, torch.float32) for s in ((length,), (tokens, features), (units, features))]
    if found != expected:
        raise RuntimeError(f"A sparse product expected tensors of {expected}, but got {found}.")
    transposed = not weight.is_contiguous()
    weight = weight.T if transposed else weight
    # Each thread has one task, and one panel to pack its part of the weight into.
    threads = torch.get_num_threads()
    panels = rows.new_empty(threads * band * panel_width(target().lanes))
    operands = [each.contiguous() for each in (starts, positions, values, rows, weight)]
    sizes = threads, tokens, units, features, band, length
    call(
        f"kernels.sparse.multiplying:{kernel}",
        threads,
        *sizes,
        panels,
        *operands,
        transposed=transposed,
    )
