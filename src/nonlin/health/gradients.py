"""Which trainable layers get no gradient, and what stops it on its way to them."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from nonlin.health import remedies
from nonlin.health.findings import Finding
from nonlin.health.outputs import LOSS
from nonlin.health.progress import look_trained
from nonlin.models.mode import tensors_in
from nonlin.models.patches import is_inside_function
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
    """Over all passes: the weights that were used, by their names, and why some got no gradient."""

    ran: dict[str, None] = field(default_factory=dict)
    reached: set[str] = field(default_factory=set)
    # With None for a gradient that arrived as zero, for no known reason.
    stopped: dict[str, Stop | None] = field(default_factory=dict)
    # Weights whose gradient could not be seen in some use, and modules, each with the reason.
    hidden: dict[str, str] = field(default_factory=dict)
    unseen: dict[str, str] = field(default_factory=dict)
    # The first layer in backward whose gradient had NaN or infinity.
    non_finite: str | None = None
    # Then a loss scaler makes gradients overflow now and then, by design.
    has_float16: bool = False

    def merge(self, other: "Flow") -> None:
        self.ran |= other.ran
        self.reached |= other.reached
        self.stopped |= other.stopped
        self.hidden |= other.hidden
        self.unseen |= other.unseen
        self.non_finite = self.non_finite or other.non_finite
        self.has_float16 |= other.has_float16


class Gradients:
    """Follows one forward pass and its backward, by the gradient at each use of a weight."""

    def __init__(self, model: nn.Module, flow: Flow) -> None:
        self._flow = flow
        self._names: dict[Tensor, str] = {each: name for name, each in model.named_parameters()}
        # Where backward has to go for the hooks to run.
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
        if name in _FLAT or not tracked:
            function = {"get": "data"}.get(name, name) if torch.is_grad_enabled() else "no_grad"
            stop = Stop(function, module)
            self._stops += [(stop, base_of(e).grad_fn or e.grad_fn) for e in given if e.grad_fn]
        trainable = [each for each in weights if each.requires_grad and each in self._names]
        if stop is not None:
            self._stop_at_weights(trainable, stop)
        elif trainable:
            names = [self._names[each] for each in trainable]
            self._flow.ran |= dict.fromkeys(names)
            # A view's hooks are lost when it is overwritten.
            for each in (base_of(e) if base_of(e).grad_fn else e for e in tracked):
                each.register_hook(partial(self._arrive, names))
                self.edges.append(get_gradient_edge(each))
                self._uses += [(weight, each.grad_fn) for weight in names]
        elif any(each.requires_grad for each in weights) and module != LOSS:
            self._flow.unseen[module or "(the model)"] = (
                "it uses a weight that is none of the model's parameters"
            )

    def _stop_at_weights(self, weights: Iterable[Tensor], stop: Stop) -> None:
        """That counts only for a weight whose other uses give it no gradient either."""
        for weight in (each for each in weights if each.ndim > 1):
            if is_inside_function():
                reason = "its gradient is hidden by an autograd.Function or a reentrant checkpoint"
                self._flow.hidden[self._names[weight]] = reason
            elif stop.function == "no_grad":
                self._without_grad.setdefault(weight, stop.module)
            elif stop.function in _FLAT or stop.function in ("detach", "data"):
                self._flow.ran[self._names[weight]] = None
                self._flow.stopped[self._names[weight]] = stop

    def _arrive(self, names: list[str], gradient: Tensor | None) -> None:
        if gradient is None:
            return
        self._arrived.update(names)
        ends = [1.0]
        if gradient.layout == torch.strided and gradient.numel():
            real = gradient.detach().abs() if gradient.is_complex() else gradient.detach()
            ends = [float(each) for each in real.aminmax()]
        if any(ends):
            self._flow.reached.update(names)
        self._flow.has_float16 |= gradient.dtype == torch.float16
        if not all(map(math.isfinite, ends)):
            self._flow.non_finite = self._flow.non_finite or layer_of(names[0])

    def settle(self) -> None:
        """After backward. If no stop explains a weight, the loss does not use its output."""
        flow = self._flow
        missed = [(name, node) for name, node in self._uses if name not in flow.reached]
        for stop, start in self._stops if missed else ():
            behind = _behind(start)
            for name, node in missed:
                if node in behind and (stop.function in _FLAT) == (name in self._arrived):
                    flow.stopped.setdefault(name, stop)
        zeros = [name for name, _ in missed if name in self._arrived]
        if zeros and not self._has_branch_that_starts_at_zero():
            flow.stopped = dict.fromkeys(zeros) | flow.stopped
        idle = {w: m for w, m in self._without_grad.items() if self._names[w] not in flow.ran}
        if idle and not look_trained(idle) and not self._are_a_copy(idle):
            for weight, module in idle.items():
                flow.ran[self._names[weight]] = None
                flow.stopped[self._names[weight]] = Stop("no_grad", module)
        self.edges, self._uses, self._stops = [], [], []

    def _are_a_copy(self, weights: Iterable[Tensor]) -> bool:
        """A target network has the layers of one that learns, under another first name."""
        kinds = {each: (name.partition(".")[2], each.shape) for each, name in self._names.items()}
        learning = {kinds[each] for each in self.used if self._names[each] in self._flow.ran}
        return all(kinds[each] in learning for each in weights)

    def _has_branch_that_starts_at_zero(self) -> bool:
        """As LoRA's does. The zero weight gets a gradient, and after one step so do the others."""
        return any(
            "bias" not in self._names[each] and each.requires_grad and not each.any()
            for each in self.used
        )


def layer_of(weight: str) -> str:
    return weight.rpartition(".")[0] or weight


def _behind(start: Any) -> set[Any]:
    found, pending = {start}, [start]
    while pending:
        earlier = {node for node, _ in pending.pop().next_functions if node} - found
        found |= earlier
        pending += earlier
    return found


def judge(flow: Flow, reports_zeros: bool) -> Iterator[Finding]:
    """`reports_zeros` is about a gradient that arrives as zero for no known reason."""
    by_stop: dict[Stop | None, dict[str, None]] = {}
    for name in flow.ran:
        if name in flow.stopped and name not in flow.reached:
            by_stop.setdefault(flow.stopped[name], {})[layer_of(name)] = None
    total = len({*map(layer_of, flow.ran)})
    for stop, (*layers,) in by_stop.items():
        if stop is None and not reports_zeros:
            continue
        share = len(layers) / total
        cause = "It arrives as exactly zero."
        if stop is not None:
            cause = f"It stops at {stop.function} in {stop.module or 'the model'}."
        evidence = f"{len(layers)} of {total} trainable layers get no gradient. {cause}"
        remedy = remedies.restore_gradient(
            stop and stop.function, stop is not None and stop.function in _FLAT
        )
        yield Finding(
            "no_gradient", layers[-1], "error" if share == 1 else "warning", share, evidence, remedy
        )
