"""The identity, shrinkage, and a periodic activation."""

import torch
from torch import Tensor

from nonlin.activations.activation import Value
from nonlin.activations.kinds import ExactInTorch
from nonlin.activations.registry import built_in


@built_in("linear", kind=ExactInTorch)
def identity(x: Tensor) -> Tensor:
    """A copy of x."""
    return x


@built_in(
    kind=ExactInTorch,
    requires=(lambda lambd: 0 <= lambd <= 3.4e38, "a lambd from 0 to float32's largest"),
)
def softshrink(x: Tensor, lambd: Value = 0.5) -> Tensor:
    """0 where |x| ≤ λ, and elsewhere x moved towards 0 by λ. Donoho and Johnstone (1994)."""
    return torch.where(x.abs() <= lambd, 0, torch.where(x > 0, x - lambd, x + lambd))


@built_in(kind=ExactInTorch)
def hardshrink(x: Tensor, lambd: Value = 0.5) -> Tensor:
    """0 where |x| ≤ λ, and x elsewhere."""
    return torch.where(x.abs() <= lambd, 0, x)


@built_in(derivative=lambda x: torch.tanh(x) ** 2)
def tanhshrink(x: Tensor) -> Tensor:
    """x - tanh(x)."""
    # Near 0 the difference cancels. Lambert's continued fraction for tanh gives it directly.
    s = x**2
    above = 675675 + s * (45045 + s * (594 + s))
    below = 2027025 + s * (945945 + s * (51975 + s * (630 + s)))
    return torch.where(x.abs() < 1, x * s * (above / below), x - torch.tanh(x))


@built_in(derivative=lambda x, alpha: (torch.sin(alpha * x) + torch.cos(alpha * x)) ** 2)
def snake(x: Tensor, alpha: Value = 1.0) -> Tensor:
    """x + sin²(αx) / α, for periodic data. Ziyin, Hartwig and Ueda (2020)."""
    return torch.where((alpha * x).isinf(), x, x + torch.sin(alpha * x) ** 2 / alpha)
