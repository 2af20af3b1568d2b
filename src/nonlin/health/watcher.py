"""Gathering the statistics of every site, over any number of forward and backward passes."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from nonlin.health import recurrent, remedies, sampling
from nonlin.health.curve import Curve
from nonlin.health.findings import LOSS, MODEL
from nonlin.health.gradients import GradientTracker, layer_of
from nonlin.health.inline import FoundActivation, is_torch_activation, is_vector
from nonlin.health.masks import Mask
from nonlin.health.origins import Origin, Role
from nonlin.health.outputs import LastActivation, OutputChecker
from nonlin.health.record import Record
from nonlin.health.site import Site
from nonlin.health.softmaxes import Softmax, attention_weights
from nonlin.health.walker import Walker
from nonlin.internals import transforms_are_active
from nonlin.models.interception import Call, is_float_tensor
from nonlin.models.naming import name_of
from nonlin.workloads.runner import float_tensors

_ATTENTION = ("scaled_dot_product_attention", "multi_head_attention_forward")
_CHOICES = ("topk", "argmax", "max")
_MAX_EXPERTS = 512


class Watcher(Walker):
    """Adds each pass to `record`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.record = Record()
        self._start_pass()

    def _start_pass(self) -> None:
        self.gradients = GradientTracker(self.model, self.record.flow)
        self._outputs = OutputChecker(self.record.findings, self.record.losses)
        # The padding mask at the last site that had a sequence dimension.
        self.mask: Mask | None = None
        # Each site and each softmax or selection, with the number of layers that ran before it.
        self._sites: list[tuple[Site, int]] = []
        self._choices: list[tuple[tuple[str, int], Softmax, int]] = []
        # For each recurrent cell and each of its steps, whether its state required grad.
        self._state_requires_grad: dict[str, list[bool]] = {}
        self._calls: Counter[nn.Module] = Counter()
        # The first module whose output was not finite, and the cause.
        self._first_non_finite: tuple[str, str] | None = None
        self._has_bad_input = self._in_loss = False

    def begin(self, root: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._start_pass()
        inputs = [each.detach() for each in (*args, *kwargs.values()) if is_float_tensor(each)]
        self._has_bad_input = any(has_nan_or_inf(each) for each in inputs)
        if inputs and inputs[0].numel():
            data = inputs[0].flatten()[:: 1 + 2 * (inputs[0].numel() // 2**16)].cpu().double()
            self.record.data.add(
                {"count": len(data), "sum": data.sum().item(), "squares": data.dot(data).item()}
            )
        super().begin(root, args, kwargs)

    def end(self, root: nn.Module, output: object) -> None:
        super().end(root, output)
        record, layers = self.record, len(self.origins.layers)
        record.passes += 1
        record.ran |= {self.paths[module] for module in self._users_of_weights()}
        for site, layers_before in self._sites:
            if layers_before < layers:
                site.roles.add(Role.HIDDEN)
        for each in float_tensors(output):
            self._outputs.check_prediction(each)
        for key, softmax, layers_before in self._choices:
            # A selection after the last layer is a prediction, not a choice of experts.
            is_inner = layers_before < layers or not softmax.is_selection
            if is_inner and key[0] not in self._outputs.predictions:
                record.add_softmax(key, softmax)
        for cell, steps in self._state_requires_grad.items():
            if len(steps) > 2 and not any(steps) and cell in map(layer_of, record.flow.ran):
                record.findings.setdefault(cell, recurrent.detached(cell, len(steps)))
        # Masks can hold infinity, so it counts only if it reaches an activation or the output.
        if self._first_non_finite is not None and record.non_finite is None:
            maxima = [torch.from_numpy(site.max_input) for site, _ in self._sites]
            if any(map(has_nan_or_inf, [*maxima, *float_tensors(output)])):
                record.non_finite = self._first_non_finite

    @contextmanager
    def in_loss(self, root: nn.Module) -> Iterator[None]:
        self._in_loss = True
        with self.resumed(root):
            yield

    def on_module_output(self, module: nn.Module, output: object) -> None:
        self.record.ran.add(self.paths[module])
        self._calls[module] += 1
        if transforms_are_active():
            return
        if self._first_non_finite is None and any(map(has_nan_or_inf, float_tensors(output))):
            weights = [*module.parameters(), *module.buffers()]
            cause = "weights" if any(map(has_nan_or_inf, weights)) else "arithmetic"
            self._first_non_finite = self.paths[module], "input" if self._has_bad_input else cause

    def unreadable(self, reason: str) -> None:
        if self._running:
            self.record.unseen[self.paths[self.place.module] or MODEL] = reason

    def on_activation(self, name: str, found: FoundActivation) -> set[Role] | None:
        call, origin, module = found.call, found.origin, self.paths[found.place.module]
        self._note_last_activation(name, found)
        x = call.x
        if self._in_loss or (origin is None and is_vector(x) and module):
            return None  # The latter is a function of parameters, such as a positive scale.
        if x.ndim < 2:  # One sample straight from a layer, or else many of a single unit.
            x = x.reshape(1, -1) if origin and origin.dim else x.reshape(-1, 1)
        dim = (origin if origin and x is call.x else Origin()).unit_dim(x)
        site = self._sample(name, module, call._replace(x=x), dim, found.place.mask)
        if site is None:
            return None
        if origin and origin.is_normalised:
            site.roles.add(Role.NORMALISED)
        if call.up is not None:
            site.roles.add(Role.GATE)
        is_hidden = origin is not None and origin.weights in self.origins.layers[:-1]
        if is_hidden and not found.is_used and found.output.grad_fn is not None:
            site.roles.add(Role.UNUSED)
        if found.output.grad_fn is not None:
            found.output.register_hook(partial(self._add_gradient, site))
            self.gradients.edges.append(get_gradient_edge(found.output))
        return site.roles

    def on_call(self, name: str, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        module = self.paths[self.place.module]
        self.gradients.note(name, args, kwargs, result, LOSS if self._in_loss else module)
        self._outputs.note(name, args, kwargs, result, self._in_loss)
        x: Any = args[0] if args else kwargs.get("input", kwargs.get("query"))
        if not is_float_tensor(x) or x.is_meta or not x.numel():
            return
        if name in ("softmax", "log_softmax"):
            self._note_softmax(name, x, args[1] if args[1:] else kwargs.get("dim"), result)
        elif self._in_loss:
            return
        elif name in _ATTENTION:
            weights = attention_weights(name, func, args, kwargs)
            self._note_weights(self.next_name("attention"), weights, -1, is_router=False)
        elif name in _CHOICES and self._is_from_router(x):
            indices = result[1] if isinstance(result, tuple) else result
            if not indices.is_floating_point() and indices.shape[: x.ndim - 1] == x.shape[:-1]:
                (choice := Softmax(True, is_selection=True)).add_choices(indices, x.shape[-1])
                key = self.next_name(name), x.shape[-1]
                self._choices.append((key, choice, len(self.origins.layers)))
        elif recurrent.is_recurrent(name):
            self._note_gates(name, args)

    def _sample(
        self, name: str, module: str, call: Call, dim: int, mask: Mask | None
    ) -> Site | None:
        x = call.x
        keep = mask.fitted(x, dim) if mask else None
        try:
            sample = sampling.take(x, call.parameters, dim, keep)
        except RuntimeError:
            self.record.unseen[name] = (
                "it is inside a vmap, or its parameters are wider than its input"
            )
            return None
        if sample is None:
            return None
        if x.ndim > 2:
            self.mask = mask
        self.record.is_masked |= keep is not None
        key = name, x.shape[dim]
        site = self.record.sites.get(key)
        if site is None:
            site = self.record.sites[key] = Site(name, module, call.formula, x.shape[dim])
        if site.formula is not call.formula:  # Its settings have changed.
            site.flush()
            site.formula = call.formula
        site.add(sample)
        self._sites.append((site, len(self.origins.layers)))
        return site

    def _add_gradient(self, site: Site, gradient: Tensor) -> None:
        if self._pass is None:  # Ignore gradients that forward itself computes.
            site.add_gradient(gradient)

    def _note_last_activation(self, name: str, found: FoundActivation) -> None:
        outer_call, module = found.outer_call, found.place.module
        is_module = found.is_module or is_torch_activation(module)
        activation = found.call.function or name_of(found.call.formula)
        remedy = partial(self._removal, activation, module, is_module)
        if outer_call.up is None:
            self._outputs.last_activations[found.result] = LastActivation(
                name, activation, remedy, Curve.of(outer_call)
            )

    def _removal(self, activation: str, module: nn.Module, is_module: bool) -> str:
        """The remedy that removes an activation. A module that runs twice must not be replaced."""
        return remedies.remove(
            activation, self.paths[module], is_module and self._calls[module] <= 1
        )

    def _note_softmax(self, name: str, x: Tensor, dim: Any, result: Tensor) -> None:
        if dim is None:  # torch's implicit dim.
            dim = 0 if x.ndim in (0, 1, 3) else 1
        if not isinstance(dim, int) or not x.ndim:
            return
        site, module, last_activations = (
            self.next_name(name),
            self.place.module,
            self._outputs.last_activations,
        )
        remedy = partial(self._removal, name, module, is_torch_activation(module))
        last_activations[result] = LastActivation(
            site, name, remedy, None, x.shape, dim % x.ndim, last_activations.get(x)
        )
        if self._in_loss:
            self._outputs.check_prediction(result)
        elif name == "softmax":
            is_router = dim % x.ndim == x.ndim - 1 and self._is_from_router(x)
            self._note_weights(site, result, dim, is_router)

    def _note_weights(self, name: str, weights: Tensor, dim: int, is_router: bool) -> None:
        if weights.shape[dim] > 1:
            (softmax := Softmax(is_router)).add_weights(weights, dim)
            self._choices.append(((name, weights.shape[dim] * is_router), softmax, 0))

    def _is_from_router(self, scores: Tensor) -> bool:
        """Whether the last dimension has a small layer's outputs, or a softmax of those."""
        origin = self.origins.get(scores)
        if origin is None or origin.dim != -1 or not 1 < origin.units <= _MAX_EXPERTS:
            return False
        return origin.weights is not None or scores in self._outputs.last_activations

    def _note_gates(self, function: str, args: Any) -> None:
        module = self.paths[self.place.module]
        if torch.is_grad_enabled() and function.endswith("_cell"):
            self._state_requires_grad.setdefault(module, []).append(
                recurrent.requires_grad(args[1])
            )
        for gate in recurrent.gates_of(function, args):
            # A cell is called for each step, and all those are one site.
            name = f"{module}:{gate.name}{gate.suffix}".removeprefix(":")
            call = Call(gate.formula, gate.input, (), False)
            if site := self._sample(name, module, call, 1, None):
                site.roles |= {Role.HIDDEN, Role.RECURRENT}
                if gate.name.endswith("gate"):
                    site.roles.add(Role.GATE)

    def _users_of_weights(self) -> Iterator[nn.Module]:
        """The modules whose weights were used. Attention uses a child's without calling it."""
        for module in self.paths:
            if not self.gradients.used.isdisjoint(module.parameters(recurse=False)):
                yield module


def has_nan_or_inf(tensor: Tensor) -> bool:
    """Whether it holds NaN or +inf. -inf is allowed, since masks use it."""
    tensor = tensor.detach()
    if not is_float_tensor(tensor) or tensor.is_meta or not tensor.numel():
        return False
    # The sum is the quickest pass, but it can overflow.
    return not math.isfinite(tensor.sum()) and not float(tensor.max()) < math.inf
