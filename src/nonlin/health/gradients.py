"""Finding the trainable layers that get no gradient, and the call that blocks it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from nonlin.health import remedies
from nonlin.health.findings import LOSS, MODEL, Finding
from nonlin.health.progress import look_trained
from nonlin.models.mode import tensors_in
from nonlin.models.patches import is_inside_function
from nonlin.ops.guard import base_of

# Functions whose derivative is zero everywhere.
_ZERO_DERIVATIVE = frozenset(
    {"round", "floor", "ceil", "trunc", "sign", "sgn", "heaviside", "floordiv"}
)
# Suffixes of functions that read only the shape or dtype of a tensor.
_IGNORING_VALUES = ("_like", "_as")


class Stop(NamedTuple):
    """A call that passes no gradient back, and the module that made it."""

    function: str
    module: str


@dataclass
class GradientFlow:
    """Over all passes: the names of the weights that were used, and why some got no gradient."""

    ran: dict[str, None] = field(default_factory=dict)
    # The weights that got a nonzero gradient.
    reached: set[str] = field(default_factory=set)
    # The call that blocks each weight's gradient, or None if it is zero for no known reason.
    stopped: dict[str, Stop | None] = field(default_factory=dict)
    # The weights and the modules whose gradients could not be observed, each with the reason.
    hidden: dict[str, str] = field(default_factory=dict)
    unseen: dict[str, str] = field(default_factory=dict)
    # The first layer in backward whose gradient had NaN or infinity.
    non_finite: str | None = None
    # In float16, a loss scaler makes gradients overflow now and then, by design.
    has_float16: bool = False

    def merge(self, other: "GradientFlow") -> None:
        self.ran |= other.ran
        self.reached |= other.reached
        self.stopped |= other.stopped
        self.hidden |= other.hidden
        self.unseen |= other.unseen
        self.non_finite = self.non_finite or other.non_finite
        self.has_float16 |= other.has_float16


class GradientTracker:
    """Tracks one forward and backward pass, with a gradient hook at each use of a weight."""

    def __init__(self, model: nn.Module, flow: GradientFlow) -> None:
        self._flow = flow
        self._names: dict[Tensor, str] = {each: name for name, each in model.named_parameters()}
        # Backward must reach these edges for the hooks to run.
        self.edges: list[GradientEdge] = []
        self.used: set[Tensor] = set()
        self._uses: list[tuple[str, Any]] = []
        self._stops: list[tuple[Stop, Any]] = []
        # The weights that ran under no_grad, each with the module that used it.
        self._without_grad: dict[Tensor, str] = {}
        self._arrived: set[str] = set()

    def note(self, name: str, args: Any, kwargs: dict[str, Any], result: Any, module: str) -> None:
        given, results = tensors_in([*args, *kwargs.values()]), tensors_in([result])
        weights = [each for each in given if isinstance(each, nn.Parameter)]
        self.used.update(each for each in weights if each in self._names)
        if name.endswith(_IGNORING_VALUES) or name.startswith("new_"):
            return
        if not results and name not in ("item", "tolist"):
            return
        tracked = [each for each in results if each.grad_fn is not None]
        stop = None
        if name in _ZERO_DERIVATIVE or not tracked:
            function = {"get": "data"}.get(name, name) if torch.is_grad_enabled() else "no_grad"
            stop = Stop(function, module)
            self._stops += [(stop, base_of(e).grad_fn or e.grad_fn) for e in given if e.grad_fn]
        trainable = [each for each in weights if each.requires_grad and each in self._names]
        if stop is not None:
            self._stop_at_weights(trainable, stop)
        elif trainable:
            names = [self._names[each] for each in trainable]
            self._flow.ran |= dict.fromkeys(names)
            # A view loses its hooks when it is modified in place, so the base gets them.
            for each in (base_of(e) if base_of(e).grad_fn else e for e in tracked):
                each.register_hook(partial(self._on_gradient, names))
                self.edges.append(get_gradient_edge(each))
                self._uses += [(weight, each.grad_fn) for weight in names]
        elif any(each.requires_grad for each in weights) and module != LOSS:
            self._flow.unseen[module or MODEL] = (
                "it uses a weight that is not one of the model's parameters"
            )

    def _stop_at_weights(self, weights: Iterable[Tensor], stop: Stop) -> None:
        """Record the stop. It is reported only if the weight gets no gradient from other uses."""
        for weight in (each for each in weights if each.ndim > 1):
            if is_inside_function():
                reason = "its gradient is hidden by an autograd.Function or a reentrant checkpoint"
                self._flow.hidden[self._names[weight]] = reason
            elif stop.function == "no_grad":
                self._without_grad.setdefault(weight, stop.module)
            elif stop.function in _ZERO_DERIVATIVE or stop.function in ("detach", "data"):
                self._flow.ran[self._names[weight]] = None
                self._flow.stopped[self._names[weight]] = stop

    def _on_gradient(self, names: list[str], gradient: Tensor | None) -> None:
        if gradient is None:
            return
        self._arrived.update(names)
        extremes = [1.0]
        if gradient.layout == torch.strided and gradient.numel():
            real = gradient.detach().abs() if gradient.is_complex() else gradient.detach()
            extremes = [float(each) for each in real.aminmax()]
        if any(extremes):
            self._flow.reached.update(names)
        self._flow.has_float16 |= gradient.dtype == torch.float16
        if not all(map(math.isfinite, extremes)):
            self._flow.non_finite = self._flow.non_finite or layer_of(names[0])

    def finish(self) -> None:
        """Call after backward. A weight that no stop explains is one the loss does not use."""
        flow = self._flow
        missed = [(name, node) for name, node in self._uses if name not in flow.reached]
        for stop, start in self._stops if missed else ():
            upstream = _upstream(start)
            for name, node in missed:
                if node in upstream and (stop.function in _ZERO_DERIVATIVE) == (
                    name in self._arrived
                ):
                    flow.stopped.setdefault(name, stop)
        zeros = [name for name, _ in missed if name in self._arrived]
        if zeros and not self._has_branch_that_starts_at_zero():
            flow.stopped = dict.fromkeys(zeros) | flow.stopped
        idle = {w: m for w, m in self._without_grad.items() if self._names[w] not in flow.ran}
        if idle and not look_trained(idle) and not self._are_target_network(idle):
            for weight, module in idle.items():
                flow.ran[self._names[weight]] = None
                flow.stopped[self._names[weight]] = Stop("no_grad", module)
        self.edges, self._uses, self._stops = [], [], []

    def _are_target_network(self, weights: Iterable[Tensor]) -> bool:
        """Whether these are a target network: trained layers' names under another prefix."""
        kinds = {each: (name.partition(".")[2], each.shape) for each, name in self._names.items()}
        learning = {kinds[each] for each in self.used if self._names[each] in self._flow.ran}
        return all(kinds[each] in learning for each in weights)

    def _has_branch_that_starts_at_zero(self) -> bool:
        """As in LoRA. The zero weight gets a gradient, and after one step so do the others."""
        return any(
            "bias" not in self._names[each] and each.requires_grad and not each.any()
            for each in self.used
        )


def layer_of(weight: str) -> str:
    return weight.rpartition(".")[0] or weight


def _upstream(start: Any) -> set[Any]:
    """All autograd nodes that backward can reach from `start`."""
    found, pending = {start}, [start]
    while pending:
        earlier = {node for node, _ in pending.pop().next_functions if node} - found
        found |= earlier
        pending += earlier
    return found


def findings(flow: GradientFlow) -> dict[Stop | None, Finding]:
    """A finding for each call that blocks gradients, and under None for unexplained zeros."""
    by_stop: dict[Stop | None, dict[str, None]] = {}
    for name in flow.ran:
        if name in flow.stopped and name not in flow.reached:
            by_stop.setdefault(flow.stopped[name], {})[layer_of(name)] = None
    total = len({*map(layer_of, flow.ran)})
    found = {}
    for stop, (*layers,) in by_stop.items():
        share = len(layers) / total
        cause = "The gradient is exactly zero."
        if stop is not None:
            cause = f"The gradient stops at {stop.function} in {stop.module or 'the model'}."
        evidence = f"{len(layers)} of {total} trainable layers get no gradient. {cause}"
        remedy = remedies.restore_gradient(
            stop and stop.function, stop is not None and stop.function in _ZERO_DERIVATIVE
        )
        found[stop] = Finding(
            "no_gradient", layers[-1], "error" if share == 1 else "warning", share, evidence, remedy
        )
    return found
