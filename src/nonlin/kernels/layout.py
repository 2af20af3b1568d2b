"""Describing operands of any shape and strides as rows and columns, for a kernel."""

import math
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Literal, NamedTuple

import torch

type Strides = tuple[int, ...]
# A size, and each operand's stride.
type Axis = tuple[int, Strides]

# In a shorter row, most vector lanes would be unused.
_SHORTEST_ROW = 12


class Layout(NamedTuple):
    """The sizes of the axes, outermost first and columns last, and each operand's strides."""

    sizes: tuple[int, ...]
    strides: tuple[Strides, ...]

    @property
    def rows(self) -> int:
        return math.prod(self.sizes[:-1])

    @property
    def columns(self) -> int:
        return self.sizes[-1]


class Tiling(NamedTuple):
    """The rows and columns of one task. They never depend on the number of threads."""

    rows: int
    columns: int

    def counts(self, layout: Layout) -> tuple[int, int]:
        """How many tiles lie along the rows, and how many along the columns."""
        return -(-layout.rows // self.rows), -(-layout.columns // self.columns)


class Access(NamedTuple):
    """How a kernel reads or writes one operand."""

    # None for a Python number.
    dtype: torch.dtype | None
    # The stride between columns: 0, 1, 2, or None for any other, which is passed at run time.
    step: int | None
    # For a reduced output: one sum for each row of a tile, or one for each of its columns.
    sums: Literal["rows", "columns"] | None = None
    # Whether all rows have the same elements, like a broadcast weight, which stays in the cache.
    repeats: bool = False

    @classmethod
    def of(cls, dtype: torch.dtype | None, strides: Strides) -> "Access":
        *outer, step = strides
        return cls(dtype, step if step <= 2 else None, repeats=bool(outer) and not any(outer))


class Variant(NamedTuple):
    """What a formula's kernel is specialised for. Sizes and strides are run-time arguments."""

    dtype: torch.dtype
    inputs: tuple[Access, ...]
    outputs: tuple[Access, ...]
    outer_axes: int

    @property
    def sums(self) -> bool:
        return any(each.sums for each in self.outputs)


def broadcast_strides(shape: Sequence[int], own: Sequence[int], strides: Sequence[int]) -> Strides:
    """The strides of a tensor of shape `own` after it is expanded to `shape`."""
    if 1 in own:
        strides = [stride if size != 1 else 0 for size, stride in zip(own, strides, strict=True)]
    return (0,) * (len(shape) - len(own)) + tuple(strides)


def operand_strides(shape: Sequence[int], operand: torch.Tensor | float) -> Strides:
    """`broadcast_strides` of a tensor. Those of a number are all 0."""
    if isinstance(operand, torch.Tensor):
        return broadcast_strides(shape, operand.shape, operand.stride())
    return (0,) * len(shape)


def arrange_rows(shape: Sequence[int], strides: Sequence[Strides]) -> Layout:
    """Keep the last axis as the columns, and merge the other axes where the strides allow."""
    columns = shape[-1], tuple([operand[-1] for operand in strides])
    return _layout([*_merged(shape, strides, range(len(shape) - 1)), columns])


def arrange_in_order(shape: Sequence[int], strides: Sequence[Strides]) -> Layout:
    """Keep the axes in order, so that row · columns + column is an element's flat index."""
    return _layout(_merged(shape, strides, range(len(shape))) or [(1, (1,) * len(strides))])


def arrange(shape: Sequence[int], strides: Sequence[Strides], order_by: Strides) -> Layout:
    """Sort the axes by the strides `order_by`, and merge them where all operands allow."""
    order = sorted(range(len(shape)), key=order_by.__getitem__, reverse=True)
    axes = _merged(shape, strides, order) or [(1, (1,) * len(strides))]
    longest = max(axes, key=itemgetter(0))
    if axes[-1][0] < _SHORTEST_ROW <= longest[0]:
        axes.append(axes.pop(axes.index(longest)))
    return _layout(axes)


def _merged(shape: Sequence[int], strides: Sequence[Strides], order: Iterable[int]) -> list[Axis]:
    steps_along = list(zip(*strides, strict=True))
    axes: list[Axis] = []
    for index in order:
        size, steps = shape[index], steps_along[index]
        if size != 1:
            if axes and axes[-1][1] == tuple([step * size for step in steps]):
                size *= axes.pop()[0]
            axes.append((size, steps))
    return axes


def _layout(axes: Sequence[Axis]) -> Layout:
    sizes, steps = zip(*axes, strict=True)
    return Layout(sizes, tuple(zip(*steps, strict=True)))
