"""Signal propagation in wide random networks, computed from the activation's formula.

Poole et al. (2016), Schoenholz et al. (2017). An activation is a name, a formula's text
or an `Activation`, and `**values` are its parameters and options.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from nonlin.activations.activation import Activation
from nonlin.activations.registry import get
from nonlin.health.gaussian import normal_means

# A variance outside this range counts as zero, or as infinite.
_SMALLEST, _LARGEST = 1e-12, 1e8


@dataclass(frozen=True)
class Moments:
    """Moments of an activation's output, for a normal input with mean zero."""

    mean: float
    variance: float
    mean_square: float
    # The mean square of the derivative.
    slope_mean_square: float


@dataclass(frozen=True)
class EdgeOfChaos:
    """Draw weights with variance `weight_variance / fan_in`, and biases with `bias_variance`."""

    weight_variance: float
    bias_variance: float
    fixed_point: float
    # Whether a variance that is a little too large stays near the fixed point.
    stable: bool


def moments(activation: str | Activation, variance: float = 1.0, **values: Any) -> Moments:
    """The output's mean and variance for a normal input of this variance.

    >>> round(moments("relu").mean, 3)
    0.399
    """
    _check_variances(variance=variance)
    function, scale = get(activation), math.sqrt(variance)
    function.require_pointwise("A gain or a moment")
    # Subtracting f(0) keeps a small variance from cancelling against a large mean.
    centre = float(np.nan_to_num(function(np.zeros(1), **values)[0], posinf=0, neginf=0))

    def integrands(z: np.ndarray) -> np.ndarray:
        y = function(scale * z, **values) - centre
        return np.stack([y, y * y, function.derivative(scale * z, **values) ** 2])

    shift, square, derivative_square = map(float, normal_means(integrands))
    if math.isnan(shift + square):
        raise ValueError(
            f"{function.name} has no finite mean and variance for a normal input of variance "
            f"{variance:g}: it is undefined somewhere, has a pole, or grows or oscillates too fast."
        )
    mean, spread = centre + shift, max(square - shift * shift, 0.0)
    return Moments(
        mean,
        spread,
        spread + mean * mean,
        math.inf if math.isnan(derivative_square) else derivative_square,
    )


def gain(activation: str | Activation, **values: Any) -> float:
    """1 / √E[f(z)²]: weights with standard deviation `gain / √fan_in` preserve unit variance.

    >>> round(gain("gelu"), 5)
    1.53353
    """
    mean_square = moments(activation, **values).mean_square
    if mean_square == 0:
        raise ValueError(f"{get(activation).name} is zero on normal inputs, so it has no gain.")
    return mean_square**-0.5


def variance_map(
    activation: str | Activation,
    variance: float,
    weight_variance: float | None = None,
    bias_variance: float = 0.0,
    **values: Any,
) -> float:
    """The variance of the next layer's pre-activation, given the variance of this layer's.

    `weight_variance` is a weight's variance times the fan-in. The default is the gain squared.
    """
    if weight_variance is None:
        weight_variance = gain(activation, **values) ** 2
    _check_variances(weight_variance=weight_variance, bias_variance=bias_variance)
    return weight_variance * moments(activation, variance, **values).mean_square + bias_variance


def fixed_point(
    activation: str | Activation,
    weight_variance: float | None = None,
    bias_variance: float = 0.0,
    *,
    start: float = 1.0,
    **values: Any,
) -> float:
    """The nearest fixed point of `variance_map`, in the direction that it moves `start`.

    0 if the signal dies out, and infinity if it explodes.
    """
    if weight_variance is None:
        weight_variance = gain(activation, **values) ** 2
    variance_map(activation, start, weight_variance, bias_variance, **values)  # Validates.

    def growth(variance: float) -> float:
        return (
            variance_map(activation, variance, weight_variance, bias_variance, **values) - variance
        )

    return _find_root(growth, max(start, _SMALLEST))


def edge_of_chaos(
    activation: str | Activation, bias_variance: float = 0.0, **values: Any
) -> EdgeOfChaos:
    """The initialisation under which both signal and gradient keep their size at any depth.

    >>> round(edge_of_chaos("tanh", bias_variance=0.05).weight_variance, 5)
    1.76095
    """
    _check_variances(bias_variance=bias_variance)
    name = get(activation).name
    if not 0 < moments(activation, **values).slope_mean_square < math.inf:
        raise ValueError(f"{name} has no edge of chaos: its derivative is zero or unbounded.")

    def growth(variance: float) -> float:
        """The change in variance per layer, with weights that preserve the gradient's size."""
        at = moments(activation, variance, **values)
        kept = at.mean_square / at.slope_mean_square if at.slope_mean_square else math.inf
        return kept + bias_variance - variance

    point = _find_root(growth, 1.0)
    if math.isinf(point):
        raise ValueError(
            f"{name} has no edge of chaos at a bias variance of {bias_variance:g}: wherever the "
            "gradient keeps its size, the signal grows without bound."
        )
    weight_variance = 1 / moments(activation, max(point, _SMALLEST**2), **values).slope_mean_square
    above = max(point * 1.001, 1e-4)
    mapped = variance_map(activation, above, weight_variance, bias_variance, **values)
    return EdgeOfChaos(weight_variance, bias_variance, point, mapped <= above * (1 + 1e-9))


def _find_root(growth: Callable[[float], float], start: float) -> float:
    """The zero of `growth` that is reached by following its sign from `start`."""

    def sign(variance: float) -> float:
        try:
            change = growth(variance)
        except ValueError:  # The moments overflow.
            return 1.0
        return 0.0 if abs(change) <= 1e-9 * variance else math.copysign(1.0, change)

    direction = sign(start)
    if direction == 0:
        return start
    near, far = start, start * 2**direction
    # Only a sign change ends the search, since towards a limit the growth merely gets small.
    while sign(far) != -direction:
        if not _SMALLEST < far < _LARGEST:
            return math.inf if direction > 0 else 0.0
        far *= 2**direction
    for _ in range(40):
        middle = math.sqrt(near * far)
        near, far = (near, middle) if sign(middle) == -direction else (middle, far)
    return near


def _check_variances(**variances: float) -> None:
    for name, value in variances.items():
        if not 0 <= value < math.inf:
            raise ValueError(f"{name} must be finite and at least 0, but got {value!r}.")
