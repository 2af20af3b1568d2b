"""Who competes at a point of a grid, and on which values."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nonlin.bench.compiled import compiled
from nonlin.bench.grid import Calls, Point
from nonlin.bench.suite import Options
from nonlin.bench.workloads import Function

# Each turns standard normal values into ones on which some exp, square or product underflows.
HARD_VALUES: dict[str, Callable[[Tensor], Tensor]] = {
    "std 30": lambda normal: 30 * normal,
    "near -13": lambda normal: normal / 2 - 13,
    "near 1e-20": lambda normal: 1e-20 * normal,
    "subnormal": lambda normal: torch.finfo(normal.dtype).smallest_normal / 8 * normal,
}


def against_peers(point: Point, options: Options) -> Calls:
    """nonlin, torch eager, torch.compile and a copy, all on the same tensors."""
    workload = point.workload
    functions = {"nonlin": workload.nonlin, "eager": workload.eager}
    if options.compile:
        functions["compile"] = compiled(workload, point.dtype, point.threads, point.backward)
    inputs, gradient = normal_tensors(point)
    calls = {name: one_pass(function, inputs, gradient) for name, function in functions.items()}
    sources = inputs if gradient is None else [*inputs, gradient]
    return calls | {"copy": lambda: [source.clone() for source in sources]}


def across_values(point: Point, options: Options) -> Calls:
    """nonlin against itself, on ordinary values and on hard ones."""
    inputs, gradient = normal_tensors(point)
    samples = {"normal": inputs}
    samples |= {name: list(map(harden, inputs)) for name, harden in HARD_VALUES.items()}
    function = point.workload.nonlin
    return {name: one_pass(function, values, gradient) for name, values in samples.items()}


def normal_tensors(point: Point) -> tuple[list[Tensor], Tensor | None]:
    """The inputs, and for a backward pass the incoming gradient.

    The gradient is dense, as a real layer's is. That of `.sum()` is one number, broadcast.
    """
    generator = torch.Generator().manual_seed(0)
    draw = functools.partial(torch.randn, point.size, dtype=point.dtype, generator=generator)
    return [draw() for _ in range(point.workload.inputs)], draw() if point.backward else None


def one_pass(
    function: Function, inputs: Sequence[Tensor], gradient: Tensor | None
) -> Callable[[], object]:
    """A call that runs forward, and then backward too if there is a gradient."""
    if gradient is None:
        return functools.partial(function, *inputs)
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    return lambda: torch.autograd.grad(function(*leaves), leaves, gradient)
