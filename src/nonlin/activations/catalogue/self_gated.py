"""The input times a gate that is a function of the input."""

import math
from typing import Literal

import torch
from torch import Tensor

from nonlin.activations.activation import Value
from nonlin.activations.catalogue.rectifiers import softplus
from nonlin.activations.registry import built_in


@built_in("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh")
def gelu_tanh(x: Tensor) -> Tensor:
    """x (1 + tanh(√(2/π) (x + 0.044715 x³))) / 2, within 5e-4 of gelu. GPT-2 uses it."""
    steepness = math.sqrt(8 / math.pi)
    return x * torch.sigmoid(x * (steepness + steepness * 0.044715 * x**2))


@built_in("gelu_python")
def gelu(x: Tensor, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """x Φ(x), where Φ is the standard normal distribution. Hendrycks and Gimpel (2016)."""
    return gelu_tanh(x) if approximate == "tanh" else x * torch.special.ndtr(x)


@built_in()
def gelu_10(x: Tensor) -> Tensor:
    """gelu clamped to [-10, 10], for quantisation."""
    return gelu(x).clamp(max=10)  # gelu never falls below -0.17.


@built_in()
def swish(x: Tensor, beta: Value = 1.0) -> Tensor:
    """x σ(βx), from x / 2 at β = 0 towards ReLU. Ramachandran, Zoph and Le (2017)."""
    return x * torch.sigmoid(beta * x)


@built_in()
def silu(x: Tensor) -> Tensor:
    """x σ(x). Elfwing, Uchibe and Doya (2017)."""
    return swish(x)


@built_in()
def quick_gelu(x: Tensor) -> Tensor:
    """x σ(1.702 x), a rough approximation of gelu. CLIP uses it."""
    return swish(x, 1.702)


def _mish_derivative(x: Tensor) -> Tensor:
    """Written over one denominator, to stay accurate where the derivative crosses zero."""
    x = x.clamp(-800, 21)  # Beyond these bounds the derivative is 0 and 1.
    e = torch.exp(x)
    return e * (((e + 4) * e + (4 * x + 6)) * e + (4 * x + 4)) / (e * (e + 2) + 2) ** 2


@built_in(derivative=_mish_derivative)
def mish(x: Tensor) -> Tensor:
    """x tanh(softplus(x)). Misra (2019)."""
    return x * torch.tanh(softplus(x))


@built_in("hard_swish")
def hardswish(x: Tensor) -> Tensor:
    """x · hardsigmoid(x). The derivative is 0 at -3 and 1 at 3. Howard et al. (2019)."""
    return torch.where(x <= -3, 0, torch.where(x >= 3, x, x * (x + 3) * (1 / 6)))


@built_in()
def hard_mish(x: Tensor) -> Tensor:
    """x · clamp(x + 2, 0, 2) / 2, timm's piecewise approximation of mish."""
    return torch.where(x < -2, 0, torch.where(x > 0, x, x * (x + 2).clamp(min=0) / 2))
