"""The calls that are timed against each other at one point of a grid."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nonlin.bench import inputs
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

# Inductor chooses between a serial and a threaded loop by the first size that it sees. So one
# graph, first shown a medium size, serves all sizes from here up, and smaller ones get their own.
_LEAST_SHARED_SIZE = 2**15


def against_eager(point: Point, options: Options) -> Calls:
    """nonlin and torch eager, on the same tensors."""
    return _calls(point, {})


def against_peers(point: Point, options: Options) -> Calls:
    """nonlin, eager, and torch.compile with one graph for all sizes."""
    return _calls(point, _compile_entry(point, options))


def against_static_peers(point: Point, options: Options) -> Calls:
    """nonlin, eager, and torch.compile with a graph for this very shape."""
    return against_peers(point, dataclasses.replace(options, static=True))


def against_peers_and_copies(point: Point, options: Options) -> Calls:
    """Adds two copies, wherever they move the same bytes as the function."""
    more = _compile_entry(point, options)
    if not point.backward and point.workload.inputs is inputs.dense:
        (buffer,) = point.arguments()
        more |= {"clone": torch.clone, "warm copy": buffer.copy_}
    return _calls(point, more)


def across_values(point: Point, options: Options) -> Calls:
    """nonlin against itself, on ordinary values and on hard ones."""
    arguments, grad_output = tensors(point)
    samples = {"normal": arguments}
    samples |= {name: list(map(harden, arguments)) for name, harden in HARD_VALUES.items()}
    function = point.workload.nonlin
    return {name: one_pass(function, values, grad_output) for name, values in samples.items()}


def tensors(point: Point) -> tuple[list[Any], Tensor | None]:
    """The arguments, and for a backward pass `grad_output`.

    `grad_output` is dense and laid out like the result, as a real layer's is. The one from
    `.sum()` is one number, broadcast.
    """
    arguments = point.arguments()
    if not point.backward:
        return arguments, None
    result = point.workload.eager(*arguments)
    return arguments, result.copy_(inputs.normal(result.shape, result.dtype, seed=3))


def one_pass(
    function: Function, arguments: Sequence[Any], grad_output: Tensor | None
) -> Callable[[], object]:
    """A call that runs forward, and then backward too if there is a `grad_output`."""
    if grad_output is None:
        return functools.partial(function, *arguments)
    leaves = [tensor.detach().requires_grad_() for tensor in arguments]
    return lambda: torch.autograd.grad(function(*leaves), leaves, grad_output, allow_unused=True)


def _calls(point: Point, more: dict[str, Function]) -> Calls:
    workload = point.workload
    functions = {"nonlin": workload.nonlin, "eager": workload.eager, **more, **workload.others}
    arguments, grad_output = tensors(point)
    return {
        name: one_pass(function, arguments, grad_output) for name, function in functions.items()
    }


def _compile_entry(point: Point, options: Options) -> dict[str, Function]:
    if not options.compile or point.workload.inputs is inputs.array:
        return {}
    if options.static or point.size < _LEAST_SHARED_SIZE:
        return {"compile": _compiled_for(point, dynamic=False)}
    return {"compile": _compiled_for(dataclasses.replace(point, size=inputs.MEDIUM), dynamic=True)}


@functools.lru_cache(maxsize=1)
def _compiled_for(point: Point, dynamic: bool) -> Function:
    return compiled(point.workload.eager, lambda each: one_pass(each, *tensors(point))(), dynamic)
