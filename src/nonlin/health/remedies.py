"""The line of code that goes with a finding."""

import math
from collections import Counter
from collections.abc import Sequence

from nonlin.activations.registry import get
from nonlin.health.layer import Layer
from nonlin.health.propagation import gain, moments, variance_map

INIT = "nonlin.init_(model)"
CLEAN_DATA = "x = torch.nan_to_num(x, nan=0.0, posinf=0.0, neginf=0.0)"
TRACE = "torch.autograd.set_detect_anomaly(True)  # names the operation in the next backward"


def standardise(mean: float, deviation: float) -> str:
    digits = 3 + max(0, math.ceil(math.log10(abs(mean) / deviation))) if mean else 3
    return f"x = (x {'-' if mean >= 0 else '+'} {abs(mean):.{digits}g}) / {deviation:.3g}"


def fresh_start(trunk: Sequence[Layer], layers: Sequence[Layer]) -> str:
    """New weights, and ReLU where no scale of weights carries the activation to this depth."""
    if not trunk:
        return INIT
    ((name, depth),) = Counter(layer.activation for layer in trunk).most_common(1)
    if _reaches(name, depth):
        return INIT
    return f"{replace(name, 'relu', trunk, layers)}; {INIT}"


def replace(old: str, new: str, trunk: Sequence[Layer], layers: Sequence[Layer]) -> str:
    """A swap that spares gates and the output."""
    inner = [layer.module for layer in trunk if layer.activation == old]
    is_all = len(inner) == sum(layer.activation == old for layer in layers)
    only = "" if is_all else f", layers=lambda name: name in {list(dict.fromkeys(inner))}"
    return f"nonlin.swap(model, {old!r}, {new!r}{only})"


def _reaches(name: str, depth: int) -> bool:
    """Whether, with its gain, the gradient and a deviation of the variance keep within bounds."""
    try:
        activation = get(name)
        per_layer = gain(activation) ** 2 * moments(activation).slope_mean_square
        drift = (variance_map(activation, 1.01) - 1) / 0.01
    except (ValueError, TypeError):  # It has parameters without defaults, or no finite moments.
        return True
    if per_layer == 0:
        return False
    return abs(math.log(per_layer)) * depth / 2 < math.log(30) and drift < 30 ** (1 / depth)
