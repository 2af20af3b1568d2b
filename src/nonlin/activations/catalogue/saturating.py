"""Activations that level off."""

import torch
from torch import Tensor

from nonlin.activations.activation import Value
from nonlin.activations.kinds import ExactInTorch
from nonlin.activations.registry import built_in


@built_in("heaviside_step")
def step(x: Tensor, threshold: Value = 0.0) -> Tensor:
    """1 if x ≥ `threshold`, else 0: the neuron of McCulloch and Pitts (1943).

    Its derivative is 0 everywhere, so no gradient passes through it.
    """
    return torch.where(x >= threshold, 1, torch.where(x < threshold, 0, x.detach()))


@built_in("logistic")
def sigmoid(x: Tensor) -> Tensor:
    """σ(x) = 1 / (1 + exp(-x))."""
    return torch.sigmoid(x)


@built_in()
def tanh(x: Tensor) -> Tensor:
    """The hyperbolic tangent, 2σ(2x) - 1."""
    return torch.tanh(x)


@built_in(derivative=lambda x: (1 / (1 + x.abs())) ** 2)
def softsign(x: Tensor) -> Tensor:
    """x / (1 + |x|), which nears ±1 more slowly than tanh. Bergstra et al. (2009)."""
    return torch.where(x.isinf(), x.sign(), x / (1 + x.abs()))


@built_in(
    kind=ExactInTorch, requires=(lambda low, high: low <= high, "min_val no greater than max_val")
)
def hardtanh(x: Tensor, min_val: Value = -1.0, max_val: Value = 1.0) -> Tensor:
    """x clamped between `min_val` and `max_val`. The derivative at either bound is 0."""
    return x.float().confine(min_val, max_val)  # type: ignore[attr-defined]


@built_in("hard_sigmoid")
def hardsigmoid(x: Tensor) -> Tensor:
    """x / 6 + 1/2, clamped to [0, 1]. The derivative at ±3 is 0. Howard et al. (2019)."""
    return (hardtanh(x, -3, 3) + 3) * (1 / 6)


@built_in("log_sigmoid")
def logsigmoid(x: Tensor) -> Tensor:
    """log σ(x) = -log(1 + exp(-x))."""
    return torch.sigmoid(x).log()


@built_in()
def laplace(x: Tensor) -> Tensor:
    """Φ((x - 0.707107) / 0.282095), a bounded approximation of relu2. Ma et al. (2022)."""
    return torch.special.ndtr((x - 0.707107) / 0.282095)
