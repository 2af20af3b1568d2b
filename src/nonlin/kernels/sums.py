"""The gradient of a broadcast operand: a kernel sums within its tiles, and torch across them."""

from typing import Literal

import torch
from torch import Tensor

from nonlin.kernels.layout import Access, Layout, Strides, Tiling

Kind = Literal["rows", "columns", "nothing"]


def sum_kind(strides: Strides) -> Kind | None:
    """What a tile can sum of an output with these strides, or None if it is no sum."""
    if 0 not in strides:
        return None
    return "rows" if strides[-1] == 0 else "columns" if not any(strides[:-1]) else "nothing"


class Sum:
    """The partial sums that stand in for one output. The kernel sees `strides` and `access`."""

    def __init__(self, kind: Kind, layout: Layout, tiling: Tiling, target: Strides) -> None:
        row_tiles, column_tiles = tiling.counts(layout)
        *outer, columns = layout.sizes
        self.shape: tuple[int, ...]
        if kind == "columns":
            self.shape, target = (row_tiles, columns), (0, target[-1])
            self.strides = (*[0] * len(outer), 1)
            self.access = Access(torch.float32, 1, kind)
        else:
            self.shape = (*outer, column_tiles if kind == "rows" else columns)
            self.strides = torch.empty(self.shape, device="meta").stride()
            self.access = (
                Access(torch.float32, 0, kind) if kind == "rows" else Access(torch.float32, 1)
            )
        self._summed = [axis for axis, stride in enumerate(target) if stride == 0]
        self._sizes = [size for size, stride in zip(self.shape, target, strict=True) if stride]
        self._steps = [stride for stride in target if stride]

    def new_partials(self, output: Tensor) -> Tensor:
        make = output.new_zeros if self.access.sums == "columns" else output.new_empty
        return make(self.shape, dtype=torch.float32)

    def finish(self, partials: Tensor, output: Tensor) -> None:
        total = output.as_strided(self._sizes, self._steps)
        if not self._sizes:
            # Only in a sum to one number does torch's order of adding follow the thread count.
            # In float64 that order does not reach a float32's last bit.
            total.copy_(partials.sum(dtype=torch.float64))
        elif output.dtype == torch.float32:
            torch.sum(partials, self._summed, out=total)
        else:
            total.copy_(partials.sum(self._summed))
