"""A projection and its loss, a chunk of tokens at a time, without materialising all logits."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from nonlin.kernels.matmul import addmm
from nonlin.ops.loss.rows import Rows

# The size of a chunk's logits, unless that leaves too few tokens for a fast matrix product.
_BYTES = {"cpu": 48 * 2**20, "cuda": 512 * 2**20}
_FEWEST_TOKENS = {"cpu": 128, "cuda": 1024}
# Smaller chunks would save little memory, and spend their time in Python.
_FEWEST_BYTES = 2**20
# How many rows of a 16-bit weight gradient are computed at a time, to add to the float32 sum.
_SLAB = {"cpu": 2**13, "cuda": 2**16}


def chunked_loss(
    rows: Rows,
    operands: Sequence[Any],
    table: Tensor,
    dtype: torch.dtype,
    grad_losses: Tensor | None,
    needed: Sequence[bool],
) -> tuple[Tensor, list[Tensor | None]]:
    """Each token's loss and, given `grad_losses`, the `needed` float32 gradients of `operands`.

    The operands are the input, the weight, the bias and the formula's parameters. The matrix
    products run in `dtype`.
    """
    input, weight, bias = (None if each is None else each.to(dtype) for each in operands[:3])
    assert input is not None and weight is not None
    (tokens, _), classes, kind = input.shape, len(weight), input.device.type
    grads = [
        torch.zeros(each.shape, dtype=torch.float32, device=input.device) if is_needed else None
        for each, is_needed in zip(operands, needed, strict=True)
    ]
    losses = table.new_zeros(tokens)
    # Ignored tokens are skipped on the CPU only, since counting them would synchronise a GPU.
    skips = input.is_cpu and table[0].min() < 0
    kept = (table[0, :, 0] >= 0).nonzero().view(-1) if skips else None
    count = tokens if kept is None else len(kept)
    size = _chunk_size(count, classes * dtype.itemsize, kind)
    buffer = input.new_empty(min(size, count), classes)
    for start in range(0, count, size):
        chosen = slice(start, start + size) if kept is None else kept[start : start + size]
        x, entries = input[chosen], table[:, chosen]
        logits = buffer[: len(x)]
        addmm(logits, bias, x, weight.T)
        losses[chosen], saved = rows.losses(logits, entries)
        if grad_losses is None:
            continue
        grad_logits, *grad_parameters = rows.gradients(
            logits, entries, saved, grad_losses[chosen], needed[3:], overwrite=True
        )
        if grads[0] is not None:
            grad_x = x.new_empty(x.shape)
            addmm(grad_x, None, grad_logits, weight)
            grads[0][chosen] = grad_x.float()
        if grads[1] is not None:
            _add_product(grads[1], grad_logits.T, x)
        if grads[2] is not None:
            grads[2] += grad_logits.sum(0)
        for total, part in zip(compress(grads[3:], needed[3:]), grad_parameters, strict=True):
            total += part  # type: ignore[operator]
    return losses, grads


def _chunk_size(tokens: int, row_bytes: int, kind: str) -> int:
    """Chunks are of about equal size, and an eighth of the tokens at most, if there are many."""
    fewest = max(_FEWEST_TOKENS[kind], _FEWEST_BYTES // row_bytes)
    most = max(min(_BYTES[kind] // row_bytes, tokens // 8), fewest)
    chunks = max(1, -(-tokens // most))
    return max(1, -(-tokens // (8 * chunks))) * 8


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    if a.dtype == total.dtype:
        addmm(total, total, a, b)
        return
    slab = _SLAB[total.device.type]
    for part, rows in zip(total.split(slab), a.split(slab), strict=True):
        part += rows @ b
