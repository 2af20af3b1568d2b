"""Gathering the statistics of every activation site, over any number of forward passes."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from nonlin.health import sampling
from nonlin.health.masks import Mask
from nonlin.health.site import Site
from nonlin.health.walker import Then, Walker
from nonlin.models.interception import Call, is_signal
from nonlin.workloads.runner import float_tensors


@dataclass
class Record:
    """All that has been seen."""

    sites: dict[tuple[str, int], Site] = field(default_factory=dict)
    # The count, sum and sum of squares of the model's first floating-point input.
    data: Counter[str] = field(default_factory=Counter)
    # The first module that gave NaN or infinity, and the cause: "input", "weights" or "arithmetic".
    non_finite: tuple[str, str] | None = None
    is_masked: bool = False

    def merge(self, other: "Record") -> None:
        for key, site in other.sites.items():
            if self.sites.setdefault(key, site) is not site:
                self.sites[key].merge(site)
        self.data.update(other.data)
        self.non_finite = self.non_finite or other.non_finite


class Watcher(Walker):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.record = Record()
        # Of the latest pass: where a gradient is wanted, and the mask of its last tokens.
        self.edges: list[GradientEdge] = []
        self.mask: Mask | None = None
        self._passed: list[tuple[Site, int]] = []
        self._suspect: tuple[str, str] | None = None
        self._has_bad_input = False

    def begin(self, root: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self.edges, self.mask, self._passed, self._suspect = [], None, [], None
        inputs = [each.detach() for each in (*args, *kwargs.values()) if is_signal(each)]
        self._has_bad_input = any(_is_broken(each) for each in inputs)
        if inputs and inputs[0].numel():
            data = inputs[0].flatten()[:: 1 + 2 * (inputs[0].numel() // 2**16)].cpu().double()
            self.record.data.update(
                count=len(data), sum=data.sum().item(), squares=data.dot(data).item()
            )
        super().begin(root, args, kwargs)

    def end(self, root: nn.Module, output: object) -> None:
        super().end(root, output)
        for site, layers_before in self._passed:
            if layers_before < len(self.origins.layers):
                site.roles.add("inner")
        # A module may well make an infinity for a mask. It counts if it reaches what matters.
        if self._suspect is not None and self.record.non_finite is None:
            peaks = [torch.from_numpy(site.peak) for site, _ in self._passed]
            if any(map(_is_broken, [*peaks, *float_tensors(output)])):
                self.record.non_finite = self._suspect

    def returned(self, module: nn.Module, output: object) -> None:
        if self._suspect is None and any(map(_is_broken, float_tensors(output))):
            weights = [*module.parameters(), *module.buffers()]
            has_bad_weights = any(map(_is_broken, weights))
            cause = "weights" if has_bad_weights else "arithmetic"
            self._suspect = self.paths[module], "input" if self._has_bad_input else cause

    def visit(self, name: str, module: str, call: Call, mask: Mask | None) -> Then | None:
        x, origin = call.x, self.origins.get(call.x)
        if x.ndim < 2:  # One sample straight from a layer, or else many of a single unit.
            x = x.reshape(1, -1) if origin and origin.dim else x.reshape(-1, 1)
        dim = self.origins.unit_dim(x)
        keep = mask.fitted(x, dim) if mask else None
        try:
            sample = sampling.take(x, call.parameters, dim, keep)
        except RuntimeError:  # The parameters are wider than the input, or it is inside a vmap.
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
            site.fold()
            site.formula = call.formula
        site.add(sample)
        if origin and origin.is_normalised:
            site.roles.add("normalised")
        if call.up is not None:
            site.roles.add("gate")
        self._passed.append((site, len(self.origins.layers)))

        def then(output: Tensor) -> set[str]:
            if output.requires_grad and output.grad_fn is not None:
                output.register_hook(site.add_gradient)
                self.edges.append(get_gradient_edge(output))
            return site.roles

        return then


def _is_broken(tensor: Tensor) -> bool:
    """Whether it holds NaN or +inf. A -inf alone is how masks are written."""
    tensor = tensor.detach()
    if not is_signal(tensor) or tensor.is_meta or not tensor.numel():
        return False
    # The sum is the quickest pass, but it can overflow.
    return not math.isfinite(tensor.sum()) and not float(tensor.max()) < math.inf
