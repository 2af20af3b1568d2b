"""Exponential linear units."""

import math
from typing import cast

import torch
from torch import Tensor

from nonlin.activations.activation import Value
from nonlin.activations.registry import built_in

SELU_ALPHA = 1.6732632423543772848
SELU_SCALE = 1.0507009873554804934


@built_in()
def elu(x: Tensor, alpha: Value = 1.0) -> Tensor:
    """x if x > 0, else α(exp(x) - 1). Clevert, Unterthiner and Hochreiter (2015)."""
    return torch.where(x > 0, x, alpha * torch.expm1(x))


@built_in()
def selu(x: Tensor) -> Tensor:
    """1.0507 · elu(x, 1.6733), which keeps mean 0 and variance 1. Klambauer et al. (2017)."""
    return torch.where(x > 0, SELU_SCALE * x, SELU_SCALE * SELU_ALPHA * torch.expm1(x))


@built_in(
    derivative=lambda x, alpha: torch.where(x > 0, 1, torch.exp(x / alpha)),
    requires=(lambda alpha: alpha != 0, "an alpha other than 0"),
)
def celu(x: Tensor, alpha: Value = 1.0) -> Tensor:
    """x if x > 0, else α(exp(x / α) - 1): an ELU with no kink. Barron (2017)."""
    return torch.where(x > 0, x, alpha * torch.expm1(x / alpha))


def _exp_remainder(x: Tensor) -> Tensor:
    """(exp(x) - 1 - x) / x², by its series, for |x| up to 3/4."""
    total = x / math.factorial(14)
    for power in range(13, 2, -1):
        total = (total + 1 / math.factorial(power)) * x
    return total + 1 / 2


@built_in()
def xielu(
    x: Tensor, alpha_p: Value = 0.8, alpha_n: Value = 0.8, beta: Value = 0.5, eps: Value = -1e-6
) -> Tensor:
    """αₚx² + βx if x > 0, else αₙ(exp(min(x, ε)) - 1 - x) + βx.

    Huang and Schlag (2024).
    """
    far = alpha_n * torch.expm1(torch.minimum(x, cast(Tensor, eps))) + (beta - alpha_n) * x
    # The two terms of `far` cancel near 0, where a learned αₙ can put a zero of the function.
    near = x * (alpha_n * x * _exp_remainder(x) + beta)
    negative = torch.where((x > -0.75) & (x < eps), near, far)
    return torch.where(x > 0, x * (alpha_p * x + beta), negative)
