"""Running a formula's kernel on tensors of any shapes, strides and dtypes.

The work of deciding how is done once for each kind of call, and kept as a plan.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nonlin.formula import Formula
from nonlin.kernels import layout as layouts
from nonlin.kernels.backends import backend_for
from nonlin.kernels.layout import Access, Layout, Strides, Variant
from nonlin.kernels.promotion import result_dtype
from nonlin.kernels.sums import Sum, sum_kind

# Takes the tensors and floats, and the tensors to write if any are given. Returns the outputs.
Plan = Callable[[Sequence[Any], Sequence[Tensor]], Sequence[Tensor]]

_MOST_PLANS = 256


def launch(formula: Formula, values: Sequence[Any], out: Sequence[Tensor] = ()) -> Sequence[Tensor]:
    """The formula's outputs, in new tensors or in `out`, which must have the full shape."""
    return plan_for(formula, values, out)(values, out)


def plan_for(formula: Formula, values: Sequence[Any], out: Sequence[Tensor] = ()) -> Plan:
    key: tuple[object, ...] = ()
    for value in (*values, *out) if out else values:
        if type(value) is float:
            key += (None,)
        else:
            key += value.dtype, value.shape, value.stride(), value.get_device()
    plan = formula.plans.get(key)
    if plan is None:
        if len(formula.plans) >= _MOST_PLANS:
            formula.plans.clear()
        plan = formula.plans[key] = _plan(formula, values, out)
    return plan


class _Result(NamedTuple):
    """What an output looks like, and the index of a value on whose device it is made."""

    shape: tuple[int, ...]
    strides: Strides
    dtype: torch.dtype
    beside: int

    def maker(self, model: Tensor) -> Callable[[Tensor], Tensor]:
        if (model.shape, model.stride(), model.dtype) == (self.shape, self.strides, self.dtype):
            return torch.empty_like  # The quickest way, by a microsecond.
        return functools.partial(
            Tensor.new_empty_strided, size=self.shape, stride=self.strides, dtype=self.dtype
        )


def _plan(formula: Formula, values: Sequence[Any], out: Sequence[Tensor]) -> Plan:
    full, results = _results(formula, values, out)
    makers = [(result.maker(values[result.beside]), result.beside) for result in results]
    if 0 in full.shape:
        return lambda values, out: out or [make(values[i]).zero_() for make, i in makers]

    inputs = [((), ()) if type(v) is float else (v.shape, v.stride()) for v in values]
    described = [*inputs, *[(result.shape, result.strides) for result in results]]
    strides = [layouts.broadcast_strides(full.shape, *each) for each in described]
    if formula.reduces:
        layout = layouts.arrange_rows(full.shape, strides)
    elif formula.noise is not None:
        layout = layouts.arrange_in_order(full.shape, strides)
    else:
        layout = layouts.arrange(full.shape, strides, results[0].strides if out else full.strides)

    device = values[full.beside].device
    backend = backend_for(device)
    kinds = [sum_kind(each) for each in layout.strides[len(values) :]]
    tiling = backend.tile(layout, whole_rows=formula.reduces, sums_columns="columns" in kinds)
    dtypes = [None if type(v) is float else v.dtype for v in values] + [r.dtype for r in results]
    strides = list(layout.strides)
    accesses = [Access.of(dtype, each) for dtype, each in zip(dtypes, strides, strict=True)]
    sums = {}
    for index, kind in enumerate(kinds):
        if kind is not None:
            position = len(values) + index
            sums[index] = Sum(kind, layout, tiling, strides[position])
            strides[position], accesses[position] = sums[index].strides, sums[index].access

    read, written = tuple(accesses[: len(values)]), tuple(accesses[len(values) :])
    variant = Variant(full.dtype, read, written, len(layout.sizes) - 1)
    kernel = backend.bind(formula, variant, Layout(layout.sizes, tuple(strides)), tiling, device)

    def run(values: Sequence[Any], out: Sequence[Tensor]) -> Sequence[Tensor]:
        outputs = out or [make(values[beside]) for make, beside in makers]
        kernel((*values, *outputs))
        return outputs

    def run_for_one(values: Sequence[Any], out: Sequence[Tensor]) -> Sequence[Tensor]:
        output = make_first(values[beside_first])
        kernel((*values, output))
        return (output,)

    def run_and_sum(values: Sequence[Any], out: Sequence[Tensor]) -> Sequence[Tensor]:
        outputs = [make(values[beside]) for make, beside in makers]
        partials = [sums[i].new_partials(o) if i in sums else o for i, o in enumerate(outputs)]
        kernel((*values, *partials))
        for index, total in sums.items():
            total.finish(partials[index], outputs[index])
        return outputs

    make_first, beside_first = makers[0]
    return run_and_sum if sums else run if out or makers[1:] else run_for_one


def _results(
    formula: Formula, values: Sequence[Any], out: Sequence[Tensor]
) -> tuple[_Result, list[_Result]]:
    """What a result of the full shape looks like, and what each output does."""
    tensors = {index: value for index, value in enumerate(values) if type(value) is not float}
    shape = tuple(torch.broadcast_tensors(*tensors.values())[0].shape)
    if any(each.shape != shape for each in out):
        raise RuntimeError(f"A result of shape {shape} does not fit in {tuple(out[0].shape)}.")
    if formula.targets:  # The last variable is the incoming gradient, in the value's dtype.
        dtype = values[-1].dtype
    else:
        dtype = out[0].dtype if out else result_dtype(list(tensors.values()))
    largest = max(tensors, key=lambda index: tensors[index].numel())
    full = _Result(shape, _dense_strides(values[largest].expand(shape)), dtype, largest)
    given = [_Result(shape, each.stride(), each.dtype, largest) for each in out]
    gradients = [
        _Result(tuple(values[i].shape), _dense_strides(values[i]), values[i].dtype, i)
        for i in formula.targets
    ]
    return full, given or gradients or [full] * len(formula.outputs)


def _dense_strides(model: Tensor) -> Strides:
    """The strides that torch gives a result computed from `model`."""
    order = torch.preserve_format if model.numel() else torch.contiguous_format
    return torch.empty_like(model, device="meta", memory_format=order).stride()
