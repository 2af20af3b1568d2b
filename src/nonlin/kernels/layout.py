"""Any shapes and strides as rows of columns, and what a kernel has to know about them."""

import math
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Literal, NamedTuple

import torch

type Strides = tuple[int, ...]
# A size, and each operand's stride.
type Axis = tuple[int, Strides]

# Along a shorter row, vectors would be mostly empty.
_SHORTEST_ROW = 12


class Layout(NamedTuple):
    """Axes from the outermost to the columns, and each operand's stride along each."""

    sizes: tuple[int, ...]
    strides: tuple[Strides, ...]

    @property
    def rows(self) -> int:
        return math.prod(self.sizes[:-1])

    @property
    def columns(self) -> int:
        return self.sizes[-1]


class Tiling(NamedTuple):
    """The rows and columns that make one task. It never depends on the number of threads."""

    rows: int
    columns: int

    def counts(self, layout: Layout) -> tuple[int, int]:
        """How many tiles lie along the rows, and how many along the columns."""
        return -(-layout.rows // self.rows), -(-layout.columns // self.columns)


class Access(NamedTuple):
    """How a kernel reads or writes one operand."""

    # None for a Python number.
    dtype: torch.dtype | None
    # The distance between columns: 0, 1, 2, or None for any other, which is known at run time.
    step: int | None
    # An output that is summed, into one number for each row of a tile or each of its columns.
    sums: Literal["rows", "columns"] | None = None
    # Whether every row has the same elements, as of a weight. Those stay in the cache.
    repeats: bool = False

    @classmethod
    def of(cls, dtype: torch.dtype | None, strides: Strides) -> "Access":
        *outer, step = strides
        return cls(dtype, step if step <= 2 else None, repeats=bool(outer) and not any(outer))


class Variant(NamedTuple):
    """All that distinguishes the kernels of one formula. Sizes and strides are arguments."""

    dtype: torch.dtype
    inputs: tuple[Access, ...]
    outputs: tuple[Access, ...]
    outer_axes: int

    @property
    def sums(self) -> bool:
        return any(each.sums for each in self.outputs)


def broadcast_strides(shape: Sequence[int], own: Sequence[int], strides: Sequence[int]) -> Strides:
    """The strides with which a tensor of shape `own` covers `shape`."""
    if 1 in own:
        strides = [stride if size != 1 else 0 for size, stride in zip(own, strides, strict=True)]
    return (0,) * (len(shape) - len(own)) + tuple(strides)


def arrange_rows(shape: Sequence[int], strides: Sequence[Strides]) -> Layout:
    """Keep the last axis as the columns, and merge the others where they allow it."""
    columns = shape[-1], tuple([operand[-1] for operand in strides])
    return _layout([*_merged(shape, strides, range(len(shape) - 1)), columns])


def arrange_in_order(shape: Sequence[int], strides: Sequence[Strides]) -> Layout:
    """Keep the axes in order, so that row · columns + column is an element's flat index."""
    return _layout(_merged(shape, strides, range(len(shape))) or [(1, (1,) * len(strides))])


def arrange(shape: Sequence[int], strides: Sequence[Strides], leader: Strides) -> Layout:
    """Order the axes as `leader` lies in memory, and merge those that all operands let merge."""
    order = sorted(range(len(shape)), key=leader.__getitem__, reverse=True)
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
