"""ReLU, and its leaky, clamped, squared and smooth variants."""

import torch
from torch import Tensor

from nonlin.activations.activation import Value
from nonlin.activations.catalogue.saturating import hardtanh
from nonlin.activations.kinds import (
    ExactInTorch,
    PerChannel,
    RandomInTraining,
    Threshold,
    WidenedByAutocast,
)
from nonlin.activations.registry import built_in


@built_in(kind=ExactInTorch)
def relu(x: Tensor) -> Tensor:
    """max(x, 0). The derivative at 0 is 0. Nair and Hinton (2010)."""
    return torch.relu(x)


@built_in(kind=ExactInTorch)
def relu6(x: Tensor) -> Tensor:
    """x clamped to [0, 6]. The derivative at either bound is 0. Krizhevsky (2010)."""
    return hardtanh(x, 0, 6)


@built_in(kind=ExactInTorch)
def leaky_relu(x: Tensor, negative_slope: Value = 0.01) -> Tensor:
    """x if x > 0, else `negative_slope` · x. Maas, Hannun and Ng (2013)."""
    return torch.where(x > 0, x, negative_slope * x)


@built_in(kind=PerChannel)
def prelu(x: Tensor, weight: Value) -> Tensor:
    """Leaky ReLU with a learned slope: one, or one for each channel. He et al. (2015)."""
    return leaky_relu(x, weight)


@built_in(
    kind=RandomInTraining,
    requires=(lambda lower, upper: lower <= upper, "lower no greater than upper"),
)
def rrelu(x: Tensor, lower: Value = 1 / 8, upper: Value = 1 / 3, training: bool = False) -> Tensor:
    """Leaky ReLU with a uniformly random slope in training, and its mean otherwise.

    Xu et al. (2015).
    """
    return leaky_relu(x, (lower + upper) / 2)


@built_in("squared_relu")
def relu2(x: Tensor) -> Tensor:
    """max(x, 0)². So et al. (2021)."""
    return torch.relu(x) ** 2


@built_in(kind=Threshold)
def threshold(x: Tensor, threshold: Value, value: Value) -> Tensor:
    """x if x > `threshold`, else `value`."""
    return torch.where(x.float() <= threshold, value, x)


@built_in(kind=WidenedByAutocast)
def softplus(x: Tensor, beta: Value = 1.0, threshold: Value = 20.0) -> Tensor:
    """log(1 + exp(βx)) / β, and x where βx exceeds `threshold`. Dugas et al. (2000)."""
    scaled = beta * x
    return torch.where(scaled > threshold, x, torch.log(1 + torch.exp(scaled)) / beta)


@built_in()
def sqrtsoftplus(x: Tensor) -> Tensor:
    """√softplus(x)."""
    # Below -40 softplus is exp(x), which underflows long before its root does.
    root = torch.log(1 + torch.exp(x.clamp(min=-40))).sqrt()
    return torch.where(x <= -40, torch.exp(x / 2), root)


def _hyperbola(size: Tensor, b: Value) -> Tensor:
    """√(size² + b), also where the square would overflow."""
    return torch.maximum(torch.sqrt(size.clamp(max=1e18) ** 2 + b), size)


def _squareplus_derivative(x: Tensor, b: Value) -> Tensor:
    size = torch.where(x < 0, -x, x)  # abs would make the second derivative 0 at x = 0.
    root = _hyperbola(size, b)
    low = b / 2 / (root + size) / root
    return torch.where(x < 0, low, 1 - low)


@built_in(derivative=_squareplus_derivative, requires=(lambda b: b > 0, "a positive b"))
def squareplus(x: Tensor, b: Value = 4.0) -> Tensor:
    """(x + √(x² + b)) / 2, a softplus without exponentials. Barron (2021)."""
    return torch.relu(x) + b / 2 / (_hyperbola(x.abs(), b) + x.abs())


@built_in()
def sparse_plus(x: Tensor) -> Tensor:
    """0 if x ≤ -1, x if x ≥ 1, else (x + 1)² / 4. Blondel et al. (2020)."""
    return torch.where(x <= -1, 0, torch.where(x >= 1, x, (x + 1) ** 2 / 4))


@built_in()
def sparse_sigmoid(x: Tensor) -> Tensor:
    """(x + 1) / 2, clamped to [0, 1]: the derivative of sparse_plus."""
    return (x.clamp(-1, 1) + 1) / 2
