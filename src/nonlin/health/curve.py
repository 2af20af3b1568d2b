"""An activation as a NumPy function, and the shape of its curve."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from nonlin.formula import Formula
from nonlin.formula.calculus import derivative as differentiate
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
        """The curve of a call, with each parameter replaced by its mean."""
        means = [torch.as_tensor(each).detach().float().mean() for each in call.parameters]
        return cls(call.formula, [each.cpu().numpy() for each in means])

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self._evaluate(self.formula, x)

    def derivative(self, x: np.ndarray) -> np.ndarray:
        return self._evaluate(_derivative_of(self.formula), x)

    def _evaluate(self, formula: Formula, x: np.ndarray) -> np.ndarray:
        # The fallback is used, since compiling a kernel would take longer than these few values.
        values = [torch.from_numpy(np.asarray(each, x.dtype)) for each in (x, *self.parameters)]
        with torch.autocast("cpu", enabled=False):
            return fallback.apply(formula.key, values).numpy()

    def typical(self) -> "Curve":
        """The same curve, with each parameter replaced by its mean."""
        return Curve(self.formula, [np.asarray(each.mean()) for each in self.parameters])

    @property
    def shape(self) -> "CurveShape":
        return _shape(self.formula, tuple(float(each.mean()) for each in self.parameters))


@dataclass(frozen=True)
class CurveShape:
    # The output for an input of zero. A unit fires when its output is above this.
    rest: float
    max_derivative: float
    # Flat in both tails.
    is_bounded: bool
    # Zero at zero and for very negative inputs. Being off there does not count as saturation.
    is_rectifier: bool
    # The ω of a curve that keeps oscillating, like sin(ω x). Otherwise zero.
    frequency: float

    @property
    def can_saturate(self) -> bool:
        """False for a step function, whose derivative is zero everywhere."""
        return self.is_bounded and self.max_derivative > 0

    @property
    def squashes(self) -> bool:
        """Whether it is bounded like tanh or sigmoid, and not like ReLU6."""
        return self.is_bounded and not self.is_rectifier


@functools.lru_cache(maxsize=256)
def is_linear(formula: Formula) -> bool:
    x = formula.variables[0]
    derivative = differentiate(formula.body, x)
    # A step function has a constant derivative too: zero.
    return x not in variables(derivative) and derivative.number != 0


@functools.lru_cache(maxsize=256)
def _derivative_of(formula: Formula) -> Formula:
    return formula.derivative()


@functools.lru_cache(maxsize=256)
def _shape(formula: Formula, parameters: tuple[float, ...]) -> CurveShape:
    curve = Curve(formula, [np.asarray(each) for each in parameters])

    def steepest(*parts: np.ndarray) -> float:
        derivatives = np.abs(curve.derivative(np.concatenate(parts)))
        return float(np.max(derivatives, where=np.isfinite(derivatives), initial=0))

    overall = steepest(_NEAR, _FAR, -_FAR)
    ends = curve(np.array([0, -1e4, 1e4]))
    is_bounded = bool(np.isfinite(ends).all()) and steepest(_TAIL, -_TAIL) <= 1e-3 * overall
    is_rectifier = bool(abs(ends[0]) + abs(ends[1]) < 1e-9 < abs(ends[2])) and overall > 0
    far = curve(np.concatenate([_FAR, -_FAR]))
    oscillates = not is_bounded and np.isfinite(far).all() and 0 < np.ptp(far) < 100
    frequency = (
        2 * overall / float(np.ptp(far))
        if oscillates and np.ptp(np.sign(curve.derivative(_FAR))) == 2
        else 0.0
    )
    max_derivative = overall if is_bounded else steepest(_NEAR)
    return CurveShape(ends[0], max_derivative, is_bounded, is_rectifier, frequency)
