"""An activation's shape, read from its own formula and derivative."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from nonlin.formula import Formula
from nonlin.formula.calculus import derivative
from nonlin.formula.graph import variables
from nonlin.models.interception import Call
from nonlin.ops import fallback

_NEAR = np.linspace(-8, 8, 513)
_FAR = np.geomspace(8, 1e4, 96)
_TAIL = np.array([7e3, 8.1e3, 9.3e3, 1e4])


@dataclass(frozen=True)
class Curve:
    """A formula with its parameters' values, which are arrays that broadcast against an input."""

    formula: Formula
    parameters: Sequence[np.ndarray] = ()

    @classmethod
    def of(cls, call: Call) -> "Curve":
        """With the mean of each parameter."""
        means = [torch.as_tensor(each).detach().float().mean() for each in call.parameters]
        return cls(call.formula, [each.cpu().numpy() for each in means])

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self._evaluate(self.formula, x)

    def slope(self, x: np.ndarray) -> np.ndarray:
        return self._evaluate(_slope_of(self.formula), x)

    def _evaluate(self, formula: Formula, x: np.ndarray) -> np.ndarray:
        # Through torch, since compiling a kernel would take longer than these few numbers do.
        values = [torch.from_numpy(np.asarray(each, x.dtype)) for each in (x, *self.parameters)]
        with torch.autocast("cpu", enabled=False):
            return fallback.apply(formula.key, values).numpy()

    def typical(self) -> "Curve":
        """With one value, the mean, for each parameter."""
        return Curve(self.formula, [np.asarray(each.mean()) for each in self.parameters])

    @property
    def shape(self) -> "CurveShape":
        return _shape(self.formula, tuple(float(each.mean()) for each in self.parameters))


@dataclass(frozen=True)
class CurveShape:
    # The output for an input of zero. A unit fires when its output is above this.
    rest: float
    peak_slope: float
    # Flat in both tails.
    is_bounded: bool
    # Zero for zero and for very negative inputs. There it is off, which is not saturation.
    is_rectifier: bool
    # The ω of a curve that swings for ever, as sin(ω x) does, and otherwise zero.
    frequency: float

    @property
    def can_saturate(self) -> bool:
        """A step has no slope to lose."""
        return self.is_bounded and self.peak_slope > 0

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
def _shape(formula: Formula, parameters: tuple[float, ...]) -> CurveShape:
    curve = Curve(formula, [np.asarray(each) for each in parameters])

    def steepest(*parts: np.ndarray) -> float:
        slopes = np.abs(curve.slope(np.concatenate(parts)))
        return float(np.max(slopes, where=np.isfinite(slopes), initial=0))

    overall = steepest(_NEAR, _FAR, -_FAR)
    ends = curve(np.array([0, -1e4, 1e4]))
    is_bounded = bool(np.isfinite(ends).all()) and steepest(_TAIL, -_TAIL) <= 1e-3 * overall
    is_rectifier = bool(abs(ends[0]) + abs(ends[1]) < 1e-9 < abs(ends[2])) and overall > 0
    far = curve(np.concatenate([_FAR, -_FAR]))
    swings = not is_bounded and np.isfinite(far).all() and 0 < np.ptp(far) < 100
    frequency = (
        2 * overall / float(np.ptp(far))
        if swings and np.ptp(np.sign(curve.slope(_FAR))) == 2
        else 0.0
    )
    peak_slope = overall if is_bounded else steepest(_NEAR)
    return CurveShape(ends[0], peak_slope, is_bounded, is_rectifier, frequency)
