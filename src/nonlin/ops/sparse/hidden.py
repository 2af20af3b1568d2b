"""A block's hidden values, at its active entries alone. A step that cannot be taken gives None."""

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
from nonlin.ops.sparse.projections import are_served, from_entries, to_entries

_GIVEN = Node("input", value="noise")


class Weights(NamedTuple):
    """The arguments of `torch.nn.functional.linear` after its input."""

    weight: Tensor
    bias: Tensor | None = None

    def are_for(self, inputs: int, outputs: int) -> bool:
        weight, bias = self
        if not are_served(weight) or weight.shape != (outputs, inputs):
            return False
        return bias is None or (are_served(bias) and bias.shape == (outputs,))


def is_plain_linear(module: object) -> bool:
    """Whether the module is known to do nothing but multiply by its weight and add its bias."""
    return type(module) is nn.Linear and not has_hooks(module)


def is_large(before: Tensor, input: object) -> bool:
    """Whether the projection of `input` that gave `before` is worth a look at its density."""
    if not isinstance(input, Tensor) or input.is_nested or not input.ndim:
        return False
    return before.numel() * input.shape[-1] >= kernels.LEAST_WORK


def seems_sparse(before: Tensor, features: int, silent: Range) -> bool:
    """Whether a few rows of a large projection's result are sparse enough to gain."""
    return (
        are_served(before)
        and not is_observed()
        and before.is_contiguous()
        and kernels.sampled_density(before, *silent) < _greatest_density(before, features)
    )


def _greatest_density(before: Tensor, features: int) -> float:
    units = before.shape[-1]
    return kernels.greatest_density(before.numel() // units, units, features)


@dataclass(frozen=True)
class Hidden:
    """A formula of the active entries, which runs as one pass when it is projected."""

    shape: torch.Size
    pattern: kernels.Pattern
    formula: Formula
    values: tuple[Any, ...]
    is_gated: bool = False
    rate: float = 0.0
    seeds: Sequence[float] = ()

    def times(self, input: Tensor, up: Weights) -> "Hidden | None":
        """These values times another projection, which is computed only where they are active."""
        if self.is_gated or self.rate or not are_served(input):
            return None
        if input.shape[:-1] != self.shape[:-1] or not up.are_for(input.shape[-1], self.shape[-1]):
            return None
        values = *self.values, to_entries(self.pattern, None, _as_matrix(input), *up)
        return replace(self, formula=self.formula.gated(), values=values, is_gated=True)

    def dropped(self, rate: float, seeds: Sequence[float] = ()) -> "Hidden":
        """These values under the mask that the dense ones get from these seeds, or new ones."""
        return replace(self, rate=rate, seeds=seeds)

    def projected(self, down: Weights) -> Tensor | None:
        features = len(down.weight)
        if not features or not down.are_for(self.shape[-1], features):
            return None
        formula, values = self.formula, self.values
        if self.rate:
            seeds = self.seeds or noise.draw_seeds(values[0])
            formula = _with_noise_given(noise.dropped(formula))
            values += self.rate, *seeds, kernels.noise_at(self.pattern, seeds)
        output = from_entries(self.pattern, pointwise(formula, *values), *down)
        return output.view(*self.shape[:-1], features)


def activated(
    formula: Formula,
    values: Sequence[float],
    silent: Range,
    before: Tensor,
    input: Tensor,
    first: Weights,
) -> Hidden | None:
    """The formula of `before`, which `seems_sparse` and is `input` projected by `first`.

    Gradients go straight to those two, so that the history of `before` is freed with it.
    """
    features, units = input.shape[-1], before.shape[-1]
    if not are_served(input) or not first.are_for(features, units):
        return None
    if before.requires_grad != needs_grad(each for each in (input, *first) if each is not None):
        return None
    matrix = before.detach().view(-1, units)
    if (found := kernels.find(matrix, *silent, _greatest_density(before, features))) is None:
        return None
    pattern, known = found
    entries = to_entries(pattern, [known], _as_matrix(input), *first)
    return Hidden(before.shape, pattern, formula, (entries, *values))


def _as_matrix(input: Tensor) -> Tensor:
    return input.reshape(-1, input.shape[-1])


def _with_noise_given(formula: Formula) -> Formula:
    """The formula with its random numbers as one more input."""
    if "noise given" not in formula.cache:
        body = substitute(formula.body, {noise.NOISE: _GIVEN})
        formula.cache["noise given"] = Formula([*formula.variables, _GIVEN], [body])
    return formula.cache["noise given"]
