"""Dropout and the stochastic gate. Backward regenerates the mask from its seeds.

Masks follow `torch.manual_seed` and have torch's distribution, but are not torch's own stream.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from nonlin.activations.activation import Activation, activation
from nonlin.activations.catalogue.exponential import SELU_ALPHA, SELU_SCALE
from nonlin.activations.catalogue.saturating import sigmoid
from nonlin.activations.registry import get
from nonlin.formula import Formula
from nonlin.formula.formula import X
from nonlin.formula.graph import Node, where
from nonlin.kernels.operands import Numbers, Tensors, split
from nonlin.ops import pointwise, uses_kernel
from nonlin.ops.dispatch_cache import DispatchCache, PreparedCall, run_prepared
from nonlin.ops.elementwise import prepare_pointwise
from nonlin.ops.noise import NOISE, RATE, SEEDS, draw_seeds, dropped

_SCALE, _SHIFT = Node("parameter", value="scale"), Node("parameter", value="shift")
_SELU_FLOOR = -SELU_ALPHA * SELU_SCALE

DROPOUT = dropped(Formula([X], [X]))
_ALPHA_DROPOUT = Formula(
    [X, RATE, _SCALE, _SHIFT, *SEEDS], [where(NOISE < RATE, _SELU_FLOOR, X) * _SCALE + _SHIFT]
)

_DISTRIBUTIONS = {"normal": activation(lambda x: torch.special.ndtr(x)), "logistic": sigmoid}


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with probability p, and scale the rest by 1 / (1 - p).

    Srivastava et al. (2014).
    """
    if not training:
        return F.dropout(input, p, training, inplace)
    return dropouts.call((input, p, inplace))


@DispatchCache
def dropouts(input: Tensor, p: float, inplace: bool) -> Tensor | PreparedCall:
    if not (0 < p < 1 and uses_kernel(input)):
        return F.dropout(input, p, True, inplace)
    return _with_noise(DROPOUT, input, [float(p)], inplace)


def alpha_dropout(
    input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Tensor:
    """Dropout for SELU networks, which keeps mean 0 and variance 1. Klambauer et al. (2017)."""
    if not training:
        return F.alpha_dropout(input, p, training, inplace)
    return _alpha_dropouts.call((input, p, inplace))


@DispatchCache
def _alpha_dropouts(input: Tensor, p: float, inplace: bool) -> Tensor | PreparedCall:
    if not (0 < p < 1 and uses_kernel(input)):
        return F.alpha_dropout(input, p, True, inplace)
    scale = 1 / math.sqrt((1 - p) * (1 + p * _SELU_FLOOR**2))
    return _with_noise(_ALPHA_DROPOUT, input, [float(p), scale, -scale * p * _SELU_FLOOR], inplace)


def stochastic_gate(
    input: Tensor, probability: str | Activation = "normal", training: bool = True
) -> Tensor:
    """Keep x with probability P(x) in training, and return the mean x · P(x) otherwise.

    `probability` is "normal" (Φ, whose mean is GELU), "logistic" (σ, whose mean is SiLU), or any
    activation or formula text. Its value is clamped to [0, 1]. Hendrycks and Gimpel (2016).
    """
    chance = distribution(probability)
    formula = chance.default_formula if uses_kernel(input) else None
    if formula is None:
        keep = chance(input).clamp(0, 1)
        if training:
            return torch.where(torch.rand_like(keep, dtype=torch.float32) >= keep, 0, input)
        return torch.where(keep == 0, 0, input * keep)
    if "stochastic gate" not in formula.cache:
        clamped = Node("clamp_max", Node("clamp_min", formula.body, 0), 1)
        sample = Formula([X, *SEEDS], [where(clamped <= NOISE, 0, X)])
        formula.cache["stochastic gate"] = (
            sample,
            Formula([X], [where(clamped <= 0, 0, X * clamped)]),
        )
    sample, mean = formula.cache["stochastic gate"]
    return (
        run_prepared(_with_noise(sample, input, [], False)) if training else pointwise(mean, input)
    )


def distribution(probability: str | Activation) -> Activation:
    """The function P for a `probability` argument of `stochastic_gate`."""
    named = _DISTRIBUTIONS.get(probability.lower()) if isinstance(probability, str) else None
    return named or get(probability)


def _with_noise(
    formula: Formula, input: Tensor, numbers: list[float], inplace: bool
) -> Tensor | PreparedCall:
    if input.ndim == 0:  # Seeds on a GPU are tensors, and would count towards its dtype.
        return run_prepared(_with_noise(formula, input[None], numbers, inplace))[0]
    if input.is_contiguous() or inplace:
        return _with_fresh_seeds(formula, input, numbers, inplace)
    # The noise follows the order of the dimensions, so put those in the order of memory.
    order = sorted(range(input.ndim), key=input.stride().__getitem__, reverse=True)
    result = run_prepared(_with_fresh_seeds(formula, input.permute(order), numbers, False))
    return result.permute([order.index(dim) for dim in range(input.ndim)])


def _with_fresh_seeds(
    formula: Formula, input: Tensor, numbers: list[float], inplace: bool
) -> PreparedCall:
    # The dispatch cache reuses `apply` only for the same input metadata, so prepare it just once.
    prepared: Callable[[Tensors, Numbers], Tensor] | None = None

    def apply(tensors: Tensors, numbers: Numbers) -> Tensor:
        nonlocal prepared
        values = (*tensors, *numbers, *draw_seeds(tensors[0]))
        if prepared is not None:
            return prepared(*split(values))
        found = prepare_pointwise(formula, values, inplace)
        prepared = found.apply if isinstance(found, PreparedCall) else None
        return run_prepared(found)

    return PreparedCall(apply, [input], numbers)
