"""A block's hidden values at its active entries. A step returns None if it cannot run sparsely."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nonlin.formula import Formula
from nonlin.formula.graph import Node, substitute
from nonlin.formula.ranges import Range
from nonlin.kernels import sparse as kernels
from nonlin.ops import noise
from nonlin.ops.elementwise import pointwise
from nonlin.ops.guard import has_hooks, needs_grad
from nonlin.ops.observing import is_observed
from nonlin.ops.sparse.projections import can_use_kernels, from_entries, to_entries

_NOISE_INPUT = Node("input", value="noise")


class Weights(NamedTuple):
    """The arguments of `torch.nn.functional.linear` after its input."""

    weight: Tensor
    bias: Tensor | None = None

    def fits(self, inputs: int, outputs: int) -> bool:
        weight, bias = self
        if not can_use_kernels(weight) or weight.shape != (outputs, inputs):
            return False
        return bias is None or (can_use_kernels(bias) and bias.shape == (outputs,))


def is_plain_linear(module: object) -> bool:
    """Whether the module is known to do nothing but multiply by its weight and add its bias."""
    return type(module) is nn.Linear and not has_hooks(module)


def is_large(pre_activation: Tensor, input: object) -> bool:
    """Whether the projection of `input` is large enough to be worth sampling its density."""
    if not isinstance(input, Tensor) or input.is_nested or not input.ndim:
        return False
    return pre_activation.numel() * input.shape[-1] >= kernels.LEAST_WORK


def seems_sparse(pre_activation: Tensor, features: int, inactive: Range) -> bool:
    """Whether a few sampled rows are sparse enough for the sparse products to be faster."""
    return (
        can_use_kernels(pre_activation)
        and not is_observed()
        and pre_activation.is_contiguous()
        and kernels.sampled_density(pre_activation, *inactive)
        < _greatest_density(pre_activation, features)
    )


def _greatest_density(pre_activation: Tensor, features: int) -> float:
    units = pre_activation.shape[-1]
    return kernels.greatest_density(pre_activation.numel() // units, units, features)


@dataclass(frozen=True)
class Hidden:
    """A pending formula of the active entries. `projected` runs it as one pointwise kernel."""

    shape: torch.Size
    pattern: kernels.Pattern
    formula: Formula
    values: tuple[Any, ...]
    is_gated: bool = False
    rate: float = 0.0
    seeds: Sequence[float] = ()

    def times(self, input: Tensor, up: Weights) -> "Hidden | None":
        """Multiply by a gated block's `up` projection, computed only at the active entries."""
        if self.is_gated or self.rate or not can_use_kernels(input):
            return None
        if input.shape[:-1] != self.shape[:-1] or not up.fits(input.shape[-1], self.shape[-1]):
            return None
        values = *self.values, to_entries(self.pattern, None, _as_matrix(input), *up)
        return replace(self, formula=self.formula.gated(), values=values, is_gated=True)

    def dropped(self, rate: float, seeds: Sequence[float] = ()) -> "Hidden":
        """Add dropout with the mask that the dense path gets from `seeds`, by default new ones."""
        return replace(self, rate=rate, seeds=seeds)

    def projected(self, down: Weights) -> Tensor | None:
        features = len(down.weight)
        if not features or not down.fits(self.shape[-1], features):
            return None
        formula, values = self.formula, self.values
        if self.rate:
            seeds = self.seeds or noise.draw_seeds(values[0])
            formula = _with_noise_input(noise.dropped(formula))
            values += self.rate, *seeds, kernels.noise_at(self.pattern, seeds)
        output = from_entries(self.pattern, pointwise(formula, *values), *down)
        return output.view(*self.shape[:-1], features)


def activated(
    formula: Formula,
    values: Sequence[float],
    inactive: Range,
    pre_activation: Tensor,
    input: Tensor,
    first: Weights,
) -> Hidden | None:
    """Apply the formula to `pre_activation`, which is `linear(input, *first)` and `seems_sparse`.

    Gradients flow directly to `input` and `first`, so the graph of `pre_activation` can be freed.
    """
    features, units = input.shape[-1], pre_activation.shape[-1]
    if not can_use_kernels(input) or not first.fits(features, units):
        return None
    sources = [each for each in (input, *first) if each is not None]
    if pre_activation.requires_grad != needs_grad(sources):
        return None
    matrix = pre_activation.detach().view(-1, units)
    found = kernels.find(matrix, *inactive, _greatest_density(pre_activation, features))
    if found is None:
        return None
    pattern, known = found
    entries = to_entries(pattern, [known], _as_matrix(input), *first)
    return Hidden(pre_activation.shape, pattern, formula, (entries, *values))


def _as_matrix(input: Tensor) -> Tensor:
    return input.reshape(-1, input.shape[-1])


def _with_noise_input(formula: Formula) -> Formula:
    """The formula with its random numbers as one more input."""
    if "noise input" not in formula.cache:
        body = substitute(formula.body, {noise.NOISE: _NOISE_INPUT})
        formula.cache["noise input"] = Formula([*formula.variables, _NOISE_INPUT], [body])
    return formula.cache["noise input"]
