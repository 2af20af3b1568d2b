"""Launching a formula's kernel on tensors of any shapes, strides and dtypes.

The layout, the kernel and the output allocators are chosen once for each combination of those, and
cached as a `Plan`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from nonlin.formula import Formula
from nonlin.kernels import layout as layouts
from nonlin.kernels.backends import backend_for
from nonlin.kernels.layout import Access, Layout, Variant
from nonlin.kernels.operands import Kernel, Numbers, Tensors, kinds_of, split
from nonlin.kernels.outputs import Output, dense_strides
from nonlin.kernels.promotion import result_dtype
from nonlin.kernels.sums import Sum, sum_kind

# Allocates the outputs, runs the kernel and returns them. It reads only each tensor's address, so a
# plan returned for a view also works for a tensor that starts at the same address.
type Plan = Callable[[Tensors, Numbers], Tensors]

_MAX_PLANS = 512


def launch(formula: Formula, values: Sequence[Any]) -> Tensors:
    """Compute the formula's outputs into new tensors."""
    return plan_for(formula, values)(*split(values))


def launch_into(formula: Formula, values: Sequence[Any], out: Tensors) -> None:
    """Write the formula's outputs into `out`, which must have the full shape."""
    kernel_into(formula, values, out)(*split([*values, *out]))


def plan_for(formula: Formula, values: Sequence[Any], like: Tensors = ()) -> Plan:
    """The cached plan for values with these dtypes, shapes and strides.

    If `like` is given, the outputs match those tensors. That gives a result another dtype or other
    strides, or gives the gradient of a vector's view the shape of the vector.
    """
    return cached(
        formula, (_plan, kinds_of([*values, *like])), lambda: _plan(formula, values, like)
    )


def kernel_into(formula: Formula, values: Sequence[Any], out: Tensors) -> Kernel:
    """The cached kernel for values and outputs with these dtypes, shapes and strides."""

    def bind() -> Kernel:
        full, results = _results(formula, values, out)
        return _bind(formula, values, full, results, results)[0]

    return cached(formula, kinds_of([*values, *out]), bind)


def cached[T](formula: Formula, key: object, make: Callable[[], T]) -> T:
    """The result of `make`, cached on the formula. A full cache is cleared."""
    found = formula.plans.get(key)
    if found is None:
        if len(formula.plans) >= _MAX_PLANS:
            formula.plans.clear()
        found = formula.plans[key] = make()
    return found


def _plan(formula: Formula, values: Sequence[Any], like: Tensors) -> Plan:
    full, results = _results(formula, values, () if formula.targets else like)
    returned = [Output.like(each) for each in like] if formula.targets and like else results
    allocators = [output.allocator() for output in returned]
    if 0 in full.shape:
        return lambda tensors, numbers: [allocate().zero_() for allocate in allocators]
    kernel, sums = _bind(formula, values, full, results, returned)
    allocate_only = allocators[0]
    for index, total in sums.items():
        allocators[index] = total.new_partials

    def run_one_output(tensors: Tensors, numbers: Numbers) -> Tensors:
        output = allocate_only()
        kernel((*tensors, output), numbers)
        return (output,)

    def run(tensors: Tensors, numbers: Numbers) -> Tensors:
        outputs = [allocate() for allocate in allocators]
        kernel((*tensors, *outputs), numbers)
        for index, total in sums.items():
            outputs[index] = total.finish(outputs[index])
        return outputs

    return run if sums or results[1:] else run_one_output


def _bind(
    formula: Formula,
    values: Sequence[Any],
    full: Output,
    results: list[Output],
    returned: list[Output],
) -> tuple[Kernel, dict[int, Sum]]:
    """The kernel, and a `Sum` by index for each output that it writes as partial sums."""
    if 0 in full.shape:
        return lambda tensors, numbers: None, {}
    strides = [layouts.operand_strides(full.shape, value) for value in values]
    strides += [layouts.broadcast_strides(full.shape, r.shape, r.strides) for r in results]
    if formula.reduces:
        layout = layouts.arrange_rows(full.shape, strides)
    elif formula.noise is not None:
        layout = layouts.arrange_in_order(full.shape, strides)
    else:
        layout = layouts.arrange(full.shape, strides, full.strides)

    backend = backend_for(full.device)
    kinds = [sum_kind(each) for each in layout.strides[len(values) :]]
    tiling = backend.tile(layout, whole_rows=formula.reduces, sums_columns="columns" in kinds)
    dtypes = [None if type(v) is float else v.dtype for v in values] + [r.dtype for r in results]
    strides = list(layout.strides)
    accesses = [Access.of(dtype, each) for dtype, each in zip(dtypes, strides, strict=True)]
    sums = {}
    for index, kind in enumerate(kinds):
        if kind is not None:
            position = len(values) + index
            sums[index] = Sum(kind, layout, tiling, strides[position], returned[index])
            strides[position], accesses[position] = sums[index].strides, sums[index].access

    read, written = tuple(accesses[: len(values)]), tuple(accesses[len(values) :])
    variant = Variant(full.dtype, read, written, len(layout.sizes) - 1)
    layout = Layout(layout.sizes, tuple(strides))
    return backend.bind(formula, variant, layout, tiling, full.device), sums


def _results(formula: Formula, values: Sequence[Any], out: Tensors) -> tuple[Output, list[Output]]:
    """The metadata of a result with the full broadcast shape, and the metadata of each output."""
    tensors, _ = split(values)
    largest = max(tensors, key=torch.numel)
    if any(each.shape != largest.shape for each in tensors):
        largest = torch.broadcast_tensors(largest.detach(), *tensors)[0]
    shape, device = tuple(largest.shape), largest.device
    if any(each.shape != shape for each in out):
        raise RuntimeError(f"A result of shape {shape} does not fit in {tuple(out[0].shape)}.")
    # A gradient's last variable is `grad_output`, which has the forward result's dtype.
    dtype = values[-1].dtype if formula.targets else result_dtype(out[:1] or tensors)
    full = Output(shape, out[0].stride() if out else dense_strides(largest), dtype, device)
    given = [Output(shape, each.stride(), each.dtype, device) for each in out]
    gradients = [Output.like(values[index]) for index in formula.targets]
    return full, given or gradients or [full] * len(formula.outputs)
