"""An activation's shape, read from its own formula and derivative."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from nonlin.formula import Formula
from nonlin.formula.calculus import derivative
from nonlin.formula.graph import variables
from nonlin.ops import torch_route

_NEAR = np.linspace(-8, 8, 513)
_FAR = np.geomspace(8, 1e4, 96)
_TAIL = np.array([7e3, 8.1e3, 9.3e3, 1e4])


@dataclass(frozen=True)
class Curve:
    """A formula with its parameters' values, which are arrays that broadcast against an input."""

    formula: Formula
    parameters: Sequence[np.ndarray] = ()

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self._evaluate(self.formula, x)

    def slope(self, x: np.ndarray) -> np.ndarray:
        return self._evaluate(_slope_of(self.formula), x)

    def _evaluate(self, formula: Formula, x: np.ndarray) -> np.ndarray:
        # Through torch, since compiling a kernel would take longer than these few numbers do.
        values = [torch.from_numpy(np.asarray(each, x.dtype)) for each in (x, *self.parameters)]
        with torch.autocast("cpu", enabled=False):
            return torch_route.apply(formula.key, values).numpy()

    def typical(self) -> "Curve":
        """With one value, the mean, for each parameter."""
        return Curve(self.formula, [np.asarray(each.mean()) for each in self.parameters])

    @property
    def shape(self) -> "Shape":
        return _shape(self.formula, tuple(float(each.mean()) for each in self.parameters))


@dataclass(frozen=True)
class Shape:
    # The output for an input of zero. A unit fires when its output is above this.
    rest: float
    peak_slope: float
    # Flat in both tails.
    is_bounded: bool
    # Zero for zero and for very negative inputs. There it is off, which is not saturation.
    is_rectifier: bool

    @property
    def squashes(self) -> bool:
        return self.is_bounded and not self.is_rectifier


@functools.lru_cache(maxsize=256)
def is_linear(formula: Formula) -> bool:
    x = formula.variables[0]
    slope = derivative(formula.body, x)
    # A step's slope is zero, too.
    return x not in variables(slope) and slope.number != 0


@functools.lru_cache(maxsize=256)
def _slope_of(formula: Formula) -> Formula:
    return formula.slope()


@functools.lru_cache(maxsize=256)
def _shape(formula: Formula, parameters: tuple[float, ...]) -> Shape:
    curve = Curve(formula, [np.asarray(each) for each in parameters])

    def steepest(*parts: np.ndarray) -> float:
        slopes = np.abs(curve.slope(np.concatenate(parts)))
        return float(np.max(slopes, where=np.isfinite(slopes), initial=0))

    overall = steepest(_NEAR, _FAR, -_FAR)
    ends = curve(np.array([0, -1e4, 1e4]))
    is_bounded = bool(np.isfinite(ends).all()) and steepest(_TAIL, -_TAIL) <= 1e-3 * overall
    is_rectifier = bool(abs(ends[0]) + abs(ends[1]) < 1e-9 < abs(ends[2])) and overall > 0
    return Shape(ends[0], overall if is_bounded else steepest(_NEAR), is_bounded, is_rectifier)
