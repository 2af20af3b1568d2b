"""Which trainable layers get no gradient, and what stops it on its way to them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from nonlin.health import remedies
from nonlin.health.findings import Finding
from nonlin.health.progress import look_trained
from nonlin.models.internals import is_inside_function
from nonlin.models.mode import tensors_in
from nonlin.ops.guard import base_of

# Their derivative is zero everywhere.
_FLAT = frozenset({"round", "floor", "ceil", "trunc", "sign", "sgn", "heaviside", "floordiv"})
# Of a tensor, these take no more than its shape or dtype.
_IGNORING_VALUES = ("_like", "_as")


class Stop(NamedTuple):
    """A call that passes no gradient back, and the module that made it."""

    function: str
    module: str


@dataclass
class Flow:
    """Over all passes: the layers that ran, by their paths, and why some got no gradient."""

    ran: dict[str, None] = field(default_factory=dict)
    reached: set[str] = field(default_factory=set)
    # With None for a gradient that arrived as zero, for no known reason.
    stopped: dict[str, Stop | None] = field(default_factory=dict)
    # The first layer in backward whose gradient had NaN or infinity.
    non_finite: str | None = None
    # Then a loss scaler makes gradients overflow now and then, by design.
    has_float16: bool = False

    def merge(self, other: "Flow") -> None:
        self.ran |= other.ran
        self.reached |= other.reached
        self.stopped |= other.stopped
        self.non_finite = self.non_finite or other.non_finite
        self.has_float16 |= other.has_float16


class Gradients:
    """Follows one forward pass and its backward."""

    def __init__(self, model: nn.Module, flow: Flow) -> None:
        self._flow = flow
        self._names: dict[Tensor, str] = {each: name for name, each in model.named_parameters()}
        # Where backward has to go for the hooks to run.
        self.edges: list[GradientEdge] = []
        self.used: set[Tensor] = set()
        self._uses: list[tuple[str, Any]] = []
        self._stops: list[tuple[Stop, Any]] = []
        self._without_grad: dict[str, tuple[Tensor, str]] = {}
        self._arrived: set[str] = set()

    def note(self, name: str, args: Any, kwargs: dict[str, Any], result: Any, module: str) -> None:
        given, results = tensors_in([*args, *kwargs.values()]), tensors_in([result])
        weights = [each for each in given if isinstance(each, nn.Parameter) and each in self._names]
        self.used.update(weights)
        if not results or name.endswith(_IGNORING_VALUES) or name.startswith("new_"):
            return
        tracked = [each for each in results if each.grad_fn is not None]
        if name in _FLAT or not tracked:
            function = (
                "no_grad" if not torch.is_grad_enabled() else "data" if name == "get" else name
            )
            nodes = [base_of(each).grad_fn or each.grad_fn for each in given if each.grad_fn]
            self._stops += [(Stop(function, module), node) for node in nodes]
        weight = next((each for each in weights if each.requires_grad), None)
        if weight is None:
            return
        layer = self._names[weight].rpartition(".")[0] or self._names[weight]
        if tracked:
            self._flow.ran[layer] = None
            for each in tracked:
                # A view's hooks are lost when it is overwritten.
                each = base_of(each) if base_of(each).grad_fn else each
                each.register_hook(partial(self._arrive, layer))
                self.edges.append(get_gradient_edge(each))
                self._uses.append((layer, each.grad_fn))
        elif not (torch.is_grad_enabled() or is_inside_function()):
            self._without_grad.setdefault(layer, (weight, module))

    def _arrive(self, layer: str, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        self._arrived.add(layer)
        is_dense = gradient.layout == torch.strided and gradient.numel()
        ends = [float(each) for each in gradient.detach().aminmax()] if is_dense else [1.0]
        if any(ends):
            self._flow.reached.add(layer)
        self._flow.has_float16 |= gradient.dtype == torch.float16
        if not all(map(math.isfinite, ends)):
            self._flow.non_finite = self._flow.non_finite or layer

    def settle(self) -> None:
        """After backward. If no stop explains a layer, the loss does not use its output."""
        missed = [(layer, node) for layer, node in self._uses if layer not in self._flow.reached]
        for stop, start in self._stops if missed else ():
            behind = _behind(start)
            for layer, node in missed:
                if node in behind and (stop.function in _FLAT) == (layer in self._arrived):
                    self._flow.stopped.setdefault(layer, stop)
        zeros = [layer for layer, _ in missed if layer in self._arrived]
        if zeros and not self._has_branch_that_starts_at_zero():
            self._flow.stopped = dict.fromkeys(zeros) | self._flow.stopped
        # Trained weights under no_grad are a frozen backbone or a teacher.
        if not look_trained(weight for weight, _ in self._without_grad.values()):
            for layer, (weight, module) in self._without_grad.items():
                if weight.ndim > 1 and layer not in self._flow.ran:
                    self._flow.ran[layer], self._flow.stopped[layer] = None, Stop("no_grad", module)
        self.edges, self._uses, self._stops = [], [], []

    def _has_branch_that_starts_at_zero(self) -> bool:
        """As LoRA's does. The zero weight gets a gradient, and after one step so do the others."""
        return any(
            "bias" not in self._names[each] and each.requires_grad and not each.any()
            for each in self.used
        )


def _behind(start: Any) -> set[Any]:
    found, pending = {start}, [start]
    while pending:
        earlier = {node for node, _ in pending.pop().next_functions if node} - found
        found |= earlier
        pending += earlier
    return found


def judge(flow: Flow, reports_zeros: bool) -> Iterator[Finding]:
    """`reports_zeros` is about a gradient that arrives as zero for no known reason."""
    by_stop: dict[Stop | None, list[str]] = {}
    for layer in flow.ran:
        if layer in flow.stopped and layer not in flow.reached:
            by_stop.setdefault(flow.stopped[layer], []).append(layer)
    for stop, layers in by_stop.items():
        if stop is None and not reports_zeros:
            continue
        share = len(layers) / len(flow.ran)
        cause = "It arrives as exactly zero."
        if stop is not None:
            cause = f"It stops at {stop.function} in {stop.module or 'the model'}."
        evidence = f"{len(layers)} of {len(flow.ran)} trainable layers get no gradient. {cause}"
        remedy = remedies.restore_gradient(
            stop and stop.function, stop is not None and stop.function in _FLAT
        )
        yield Finding(
            "no_gradient", layers[-1], "error" if share == 1 else "warning", share, evidence, remedy
        )
