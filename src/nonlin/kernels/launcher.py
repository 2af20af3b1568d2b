"""Running a formula's kernel on tensors of any shapes, strides and dtypes.

The work of deciding how is done once for each kind of call, and kept as a plan.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nonlin.formula import Formula
from nonlin.kernels import cpu
from nonlin.kernels.layout import (
    Access,
    Layout,
    Strides,
    Tiling,
    Variant,
    arrange,
    broadcast_strides,
)
from nonlin.kernels.promotion import result_dtype

Value = Tensor | float
Kernel = Callable[[Sequence[Value]], None]

_MOST_PLANS = 256


def launch(
    formula: Formula, values: Sequence[Value], out: Sequence[Tensor] = ()
) -> Sequence[Tensor]:
    """The formula's outputs, in new tensors or in `out`, which must have the full shape."""
    key = tuple(
        [
            None if type(value) is float else (value.dtype, value.shape, value.stride())  # type: ignore[union-attr]
            for value in (*values, *out)
        ]
    )
    plan = formula.plans.get(key)
    if plan is None:
        if len(formula.plans) >= _MOST_PLANS:
            formula.plans.clear()
        plan = formula.plans[key] = Plan(formula, values, out)
    return plan.run(values, out)


@dataclass(frozen=True)
class _Fresh:
    """A recipe for a new tensor on the device of one of the values."""

    beside: int
    shape: tuple[int, ...]
    strides: Strides
    dtype: torch.dtype

    def maker(self, values: Sequence[Any]) -> Callable[[Sequence[Any]], Tensor]:
        beside, shape, strides, dtype = self.beside, self.shape, self.strides, self.dtype
        model = values[beside]
        if (model.shape, model.stride(), model.dtype) == (shape, strides, dtype):
            empty_like = torch.empty_like  # The quickest way, by a microsecond.
            return lambda values: empty_like(values[beside])
        return lambda values: values[beside].new_empty_strided(shape, strides, dtype=dtype)


class Plan:
    """The kernel, the layout and the outputs for one kind of call."""

    def __init__(self, formula: Formula, values: Sequence[Any], out: Sequence[Tensor]) -> None:
        tensors = {i: value for i, value in enumerate(values) if type(value) is not float}
        shape = tuple(torch.broadcast_tensors(*tensors.values())[0].shape)
        # A gradient's last variable is the incoming gradient, which has the value's dtype.
        dtype = values[-1].dtype if formula.targets else result_dtype(list(tensors.values()))
        largest = max(tensors, key=lambda index: tensors[index].numel())
        full = _Fresh(largest, shape, _dense_strides(values[largest], shape), dtype)
        wanted = [
            _Fresh(i, tuple(values[i].shape), _dense_strides(values[i]), values[i].dtype)
            for i in formula.targets
        ] or [full] * len(formula.outputs)
        if any(each.shape != shape for each in out):
            raise RuntimeError(f"A result of shape {shape} does not fit in {tuple(out[0].shape)}.")
        if out:
            wanted = [_Fresh(largest, shape, each.stride(), each.dtype) for each in out]

        self.makers = [recipe.maker(values) for recipe in wanted]
        self.sums: dict[int, _Sum] = {}
        self.kernel: Kernel = lambda operands: None
        if 0 in shape:
            self.makers = [lambda values, make=make: make(values).zero_() for make in self.makers]  # type: ignore[misc]
            return

        described = [
            (v.shape, v.stride()) if i in tensors else ((), ()) for i, v in enumerate(values)
        ]
        described += [(recipe.shape, recipe.strides) for recipe in wanted]
        strides = [broadcast_strides(shape, *each) for each in described]
        layout = arrange(shape, strides, leader=wanted[0].strides if out else full.strides)
        kinds = [_sum_kind(layout, each) for each in layout.strides[len(values) :]]
        tiling = cpu.tile(layout, sums_columns="columns" in kinds)

        final = list(layout.strides)
        accesses = [
            Access(values[i].dtype, _step(final[i])) if i in tensors else Access(None, 0)
            for i in range(len(values))
        ]
        for index, (recipe, kind) in enumerate(zip(wanted, kinds, strict=True)):
            position = len(values) + index
            if kind is None:
                accesses.append(Access(recipe.dtype, _step(final[position])))
                continue
            self.sums[index] = summed = _Sum(kind, layout, tiling, final[position])
            final[position] = summed.kernel_strides
            accesses.append(summed.access)

        inputs, outputs = tuple(accesses[: len(values)]), tuple(accesses[len(values) :])
        variant = Variant(dtype, inputs, outputs, len(layout.sizes) - 1)
        self.kernel = cpu.bind(formula, variant, Layout(layout.sizes, tuple(final)), tiling)

    def run(self, values: Sequence[Value], out: Sequence[Tensor]) -> Sequence[Tensor]:
        results = out or [make(values) for make in self.makers]
        if not self.sums:
            self.kernel((*values, *results))
            return results
        written = list(results)
        for index, summed in self.sums.items():
            written[index] = summed.new_partials(results[index])
        self.kernel((*values, *written))
        for index, summed in self.sums.items():
            summed.finish(written[index], results[index])
        return results


class _Sum:
    """The gradient of a broadcast operand: the kernel sums within tiles, and torch across them."""

    def __init__(self, kind: str, layout: Layout, tiling: Tiling, strides: Strides) -> None:
        row_tiles, column_tiles = tiling.counts(layout)
        *outer, columns = layout.sizes
        if kind == "columns":
            self.shape, strides = (row_tiles, columns), (0, strides[-1])
            self.kernel_strides = (*[0] * len(outer), 1)
            self.access = Access(torch.float32, 1, "columns")
        else:
            self.shape = (*outer, column_tiles if kind == "rows" else columns)
            self.kernel_strides = torch.empty(self.shape, device="meta").stride()
            self.access = Access(torch.float32, *((0, "rows") if kind == "rows" else (1, None)))
        self.axes = [axis for axis, stride in enumerate(strides) if stride == 0]
        self.kept_sizes = [size for size, stride in zip(self.shape, strides, strict=True) if stride]
        self.kept_strides = [stride for stride in strides if stride]

    def new_partials(self, result: Tensor) -> Tensor:
        make = result.new_zeros if self.access.sums == "columns" else result.new_empty
        return make(self.shape, dtype=torch.float32)

    def finish(self, partials: Tensor, result: Tensor) -> None:
        # In float64 the order in which torch's threads add does not reach a float32's last bit.
        total = partials.sum(self.axes, dtype=torch.float64)
        result.as_strided(self.kept_sizes, self.kept_strides).copy_(total)


def _sum_kind(layout: Layout, strides: Strides) -> str | None:
    """How much of an output's sum a tile can do, or None if it is not summed."""
    if 0 not in strides:
        return None
    return "rows" if strides[-1] == 0 else "columns" if not any(strides[:-1]) else "nothing"


def _step(strides: Strides) -> int | None:
    return strides[-1] if strides[-1] <= 2 else None


def _dense_strides(model: Tensor, shape: Sequence[int] | None = None) -> Strides:
    """The strides that torch gives a result computed from `model`."""
    return torch.empty_like(model if shape is None else model.expand(shape), device="meta").stride()
