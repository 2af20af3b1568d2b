"""The gradient of a broadcast operand. The kernel sums within each tile, and torch across tiles."""

import math
from typing import Literal

import torch
from torch import Tensor

from nonlin.kernels.layout import Access, Layout, Strides, Tiling
from nonlin.kernels.outputs import Output

type Kind = Literal["rows", "columns", "nothing"]


def sum_kind(strides: Strides) -> Kind | None:
    """What a tile can sum for an output with these strides. None if the output is not reduced."""
    if 0 not in strides:
        return None
    return "rows" if strides[-1] == 0 else "columns" if not any(strides[:-1]) else "nothing"


class Sum:
    """The buffer of partial sums for one output. The kernel writes it by `strides` and `access`."""

    def __init__(
        self, kind: Kind, layout: Layout, tiling: Tiling, target: Strides, output: Output
    ) -> None:
        row_tiles, column_tiles = tiling.counts(layout)
        *outer, columns = layout.sizes
        shape: tuple[int, ...]
        if kind == "columns":
            shape, target = (row_tiles, columns), (0, target[-1])
        else:
            shape = (*outer, column_tiles if kind == "rows" else columns)
        self.strides = (*[0] * len(outer), 1) if kind == "columns" else _dense(shape)
        step = 0 if kind == "rows" else 1
        self.access = Access(torch.float32, step, None if kind == "nothing" else kind)

        self._summed = [axis for axis, stride in enumerate(target) if stride == 0]
        self._sizes = tuple(size for size, stride in zip(shape, target, strict=True) if stride)
        self._steps = tuple(stride for stride in target if stride)
        self._output, self._new_output = output, output.allocator()
        # Whether the sums have the same memory layout as the output.
        self._is_in_order = output.dtype == torch.float32 and self._steps == _dense(self._sizes)
        self._is_complete = self._is_in_order and math.prod(shape) == math.prod(self._sizes)
        partials = Output(shape, _dense(shape), torch.float32, output.device)
        self._new_partials = self._new_output if self._is_complete else partials.allocator()

    def new_partials(self) -> Tensor:
        partials = self._new_partials()
        return partials.zero_() if self.access.sums == "columns" else partials

    def finish(self, partials: Tensor) -> Tensor:
        if self._is_complete:
            return partials
        # torch's order of summation depends on the thread count only in a sum to a scalar. In
        # float64, the order does not affect the last bit of a float32.
        total = partials.sum(self._summed) if self._sizes else partials.sum(dtype=torch.float64)
        shape, strides, dtype, _ = self._output
        if self._is_in_order and total.dtype == dtype:
            return total if len(shape) == 1 else total.as_strided_(shape, strides)
        output = self._new_output()
        output.as_strided(self._sizes, self._steps).copy_(total)
        return output


def _dense(shape: tuple[int, ...]) -> Strides:
    return torch.empty(shape, device="meta").stride()
