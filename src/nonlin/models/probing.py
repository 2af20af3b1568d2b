"""Running a module on real numbers, to confirm its formula and to see what it costs."""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from nonlin.formula import capture
from nonlin.models.verdict import Unsuitable
from nonlin.ops import pointwise

Function = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Behaviour:
    """What a module's own forward was seen to do."""

    # Operations over the whole tensor: each reads it from memory and writes it back.
    passes: int
    # Which of "input", "output" and "intermediate" it saves for backward, at full size.
    saves: frozenset[str]
    # Whether its backward is known to be the derivative of its formula.
    plain_gradient: bool


def probe_points(dtype: torch.dtype = torch.float32) -> Tensor:
    """Eighths, where kinks lie, and tails, without which relu6 would pass for relu."""
    centre = torch.arange(-96, 97, dtype=dtype, device="cpu") / 8
    magnitudes = torch.logspace(-3, 4, 43, dtype=dtype, device="cpu")
    return torch.cat([centre, magnitudes, -magnitudes])


def observe(specimen: nn.Module, layout: Sequence[int]) -> Behaviour:
    """Probe the module on inputs of shape `layout`, in which -1 stands for any length."""
    x = _spread(probe_points(), layout)
    fused = partial(_run_fused, specimen)
    passes = _count_passes(specimen.forward, x)
    _confirm_values(specimen.forward, fused, x)
    saves = _saved_tensors(specimen.forward, x)
    plain_gradient = not has_own_backward(specimen.forward, x) and _gradients_agree(specimen, x)
    return Behaviour(passes, saves, plain_gradient)


def _spread(points: Tensor, layout: Sequence[int]) -> Tensor:
    along = points.reshape([-1 if length == -1 else 1 for length in layout])
    return along.expand(*layout).contiguous()


def _run_fused(specimen: nn.Module, x: Tensor) -> Tensor:
    captured = capture(specimen.forward, like=x)
    return pointwise(captured.formula, x, *captured.tensors, inplace=captured.inplace)


class _LargeResults(TorchFunctionMode):
    """Notes each operation that yields a tensor of the input's size."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.results: list[weakref.ref[Tensor]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.numel() == self.size:
            # These hand back a dense float32 argument untouched.
            name = getattr(func, "__name__", "")
            if name not in ("to", "float", "type", "type_as", "contiguous"):
                self.results.append(weakref.ref(result))
        return result


def _count_passes(forward: Function, x: Tensor) -> int:
    given = x.clone()
    with torch.no_grad(), _LargeResults(x.numel()) as seen:
        forward(given)
    references = [weakref.ref(given), *seen.results]
    del given
    if any(reference() is not None for reference in references):
        raise Unsuitable("its forward keeps a tensor somewhere")
    return len(seen.results)


def _confirm_values(forward: Function, fused: Function, x: Tensor) -> None:
    given, given_fused = x.clone(), x.clone()
    with torch.no_grad():
        expected, result = forward(given), fused(given_fused)
    if (expected is given) != (result is given_fused) or not _close(given_fused, given, x):
        raise Unsuitable("it writes into its input in a way that a kernel would not")
    if expected.dtype != result.dtype or not _close(result, expected, x):
        raise Unsuitable("its formula did not reproduce its values")


def _close(result: Tensor, expected: Tensor, scale: Any) -> bool:
    """Equal but for float32 rounding, which grows with `scale`, wherever the original is finite."""
    if result.shape != expected.shape:
        return False
    bound = 1e-4 * expected.abs() + 1e-5 * (1 + abs(scale))
    return bool((((result - expected).abs() <= bound) | ~expected.isfinite()).all())


def _differentiable(x: Tensor) -> Tensor:
    """A copy that needs a gradient and, not being a leaf, may be written into."""
    return x.detach().requires_grad_().clone()


def _saved_tensors(forward: Function, x: Tensor) -> frozenset[str]:
    saved: list[Tensor] = []

    def note(tensor: Tensor) -> None:
        saved.append(tensor.detach())

    given = _differentiable(x)
    with saved_tensors_hooks(note, lambda _: x):
        output = forward(given)
    # In place the two share an address, and what is there afterwards is the output.
    roles = {given.data_ptr(): "input", output.data_ptr(): "output"}
    large = [tensor for tensor in saved if tensor.nbytes >= x.nbytes]
    return frozenset(roles.get(tensor.data_ptr(), "intermediate") for tensor in large)


def has_own_backward(forward: Function, x: Tensor) -> bool:
    """A custom autograd Function may clip, log or rescale in ways that no probe would reveal."""
    pending = {forward(_differentiable(x)).grad_fn}
    seen = set()
    while pending:
        node = pending.pop()
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            return True
        if node is not None and node not in seen:
            seen.add(node)
            pending.update(following for following, _ in node.next_functions)
    return False


def _gradients_agree(specimen: nn.Module, x: Tensor) -> bool:
    parameters = [
        parameter.requires_grad_()
        for parameter in specimen.parameters()
        if parameter.is_floating_point()
    ]
    fused = partial(_run_fused, specimen)
    # A parameter's gradient is a sum, in which the far tails would drown everything else.
    near = x.clamp(-4, 4)
    try:
        expected = _gradients(specimen.forward, x, []) + _gradients(
            specimen.forward, near, parameters
        )
    except RuntimeError:
        return False  # The original cannot be differentiated, and should go on saying so.
    results = _gradients(fused, x, []) + _gradients(fused, near, parameters)
    scales = [x, near, *[math.sqrt(x.numel()) * 4] * len(parameters)]
    return all(map(_close, results, expected, scales))


def _gradients(function: Function, x: Tensor, parameters: Sequence[Tensor]) -> tuple[Tensor, ...]:
    leaf = x.detach().requires_grad_()
    total = function(leaf.clone()).sum()
    return torch.autograd.grad(total, [leaf, *parameters], materialize_grads=True)
