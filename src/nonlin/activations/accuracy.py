"""The accuracy contract as code, and `check`, which measures an activation against it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from nonlin.activations.base import ActivationBase
from nonlin.display import Report, Table

DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# In float32 a result may be off by this many ulp, plus the effect of INPUT_ULPS in its input.
ALLOWED_ULPS = {"value": 4, "derivative": 8}
INPUT_ULPS = 2
# Smaller errors do not count, so that kernels may flush subnormal numbers to zero.
NEGLIGIBLE = 1e-35

_FLOAT64_EXPONENT_BITS = 0x7FF << 52


@dataclass(frozen=True)
class WorstError:
    """The largest error in ulp and the largest share of the bound, each with its input."""

    ulps: float
    ulps_input: float
    share: float
    share_input: float

    def merge(self, other: WorstError) -> WorstError:
        """The worst errors of both."""
        by_ulps = max(self, other, key=lambda error: error.ulps)
        by_share = max(self, other, key=lambda error: error.share)
        return WorstError(by_ulps.ulps, by_ulps.ulps_input, by_share.share, by_share.share_input)


class Contract:
    """The error that the contract allows at the inputs `x`, for results in the dtype of `x`.

    `quantity` is "value" or "derivative". `exact` is that quantity in float64, and `derivative` is
    the derivative of `exact`.
    """

    def __init__(self, quantity: str, x: Tensor, exact: Tensor, derivative: Tensor) -> None:
        self.x = x
        self.exact = _as_finite_float64(exact, x.dtype)
        self.ulp = ulp(self.exact, x.dtype)
        if x.dtype == torch.float32:
            sensitivity = derivative.abs().nan_to_num_(nan=0.0, posinf=0.0).mul_(ulp(x, x.dtype))
            self.bound = ALLOWED_ULPS[quantity] * self.ulp + INPUT_ULPS * sensitivity + NEGLIGIBLE
        else:
            self.bound = self.ulp.clamp(min=NEGLIGIBLE)

    def worst_error(self, result: Tensor) -> WorstError:
        """The worst error in `result`. A share of the bound above 1 breaks the contract."""
        error = (_as_finite_float64(result, self.x.dtype) - self.exact).abs_()
        shares = error / self.bound
        ulps = torch.threshold_(error, NEGLIGIBLE, 0.0).div_(self.ulp)
        return WorstError(*self._largest(ulps), *self._largest(shares))

    def _largest(self, errors: Tensor) -> tuple[float, float]:
        index = int(errors.numpy(force=True).argmax())  # Several times as fast as torch's argmax.
        return errors[index].item(), self.x[index].item()


def ulp(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The spacing of `dtype`'s numbers at each of `values`, in float64."""
    limits = torch.finfo(dtype)
    magnitude = values.double().abs().clamp_(limits.smallest_normal, limits.max)
    power_of_two = magnitude.view(torch.int64).bitwise_and_(_FLOAT64_EXPONENT_BITS)
    return power_of_two.view(torch.float64).mul_(limits.eps)


def _as_finite_float64(values: Tensor, dtype: torch.dtype) -> Tensor:
    """`values` in float64, such that any two have a finite distance.

    A value that overflows `dtype` becomes one ulp more than its largest number. NaN becomes a
    number so large that only another NaN is close to it.
    """
    overflow = 2.0 ** math.ceil(math.log2(torch.finfo(dtype).max))
    return values.double().clamp(-overflow, overflow).nan_to_num_(nan=1e200)


def bit_patterns(dtype: torch.dtype, start: int, stop: int, stride: int = 1) -> Tensor:
    """The finite numbers of `dtype` whose bits, as integers, are in range(start, stop, stride)."""
    integer = torch.int32 if dtype == torch.float32 else torch.int16
    numbers = torch.arange(start, stop, stride, device="cpu").to(integer).view(dtype)
    finite = numbers.isfinite()
    return numbers if finite.all() else numbers[finite]


def sample_inputs(dtype: torch.dtype) -> Tensor:
    """Every finite 16-bit number; for float32, every magnitude and a fine grid over [-20, 20]."""
    if dtype != torch.float32:
        return bit_patterns(dtype, 0, 2**16)
    every_magnitude = bit_patterns(dtype, 0, 2**32, stride=32_749)  # A prime varies the low bits.
    grid = torch.linspace(-20, 20, 2**17 - 1, dtype=dtype, device="cpu")
    return torch.cat([every_magnitude, grid])


def without(x: Tensor, points: Iterable[float]) -> Tensor:
    """`x` without the numbers to which `points` round in its dtype."""
    rounded = torch.tensor(list(points), dtype=x.dtype, device=x.device)
    return x[(x.unsqueeze(1) != rounded).all(dim=1)]


@dataclass(frozen=True)
class Measurement:
    """The worst error of the value or of the derivative, in one dtype."""

    dtype: str
    quantity: str
    inputs: int
    worst: WorstError


@dataclass
class AccuracyReport(Report):
    """An activation's measured errors, as `Activation.check` returns them."""

    name: str
    values: dict[str, Any]
    measurements: list[Measurement]

    @property
    def within_contract(self) -> bool:
        """Whether every error is within the bound that the built-in activations meet."""
        return all(measurement.worst.share <= 1 for measurement in self.measurements)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"within_contract": self.within_contract}

    def tables(self) -> list[Table]:
        arguments = "".join(f", {name}={value!r}" for name, value in self.values.items())
        columns = ["dtype", "of", "inputs", "worst ulp", "at", "share of bound", "at"]
        rows = [_row(measurement) for measurement in self.measurements]
        outcome = "Within" if self.within_contract else "Outside"
        notes = (
            f"{outcome} the accuracy contract, measured against the same formula in float64.",
            "Near a zero, many ulp can be a small error: the share of the bound allows for that.",
        )
        return [Table(f"Accuracy of {self.name}(x{arguments})", columns, rows, notes)]


def _row(measurement: Measurement) -> list[str]:
    worst = measurement.worst
    return [
        measurement.dtype,
        measurement.quantity,
        f"{measurement.inputs:,}",
        f"{worst.ulps:.3g}",
        f"{worst.ulps_input:.9g}",
        f"{worst.share:.3g}",
        f"{worst.share_input:.9g}",
    ]


def check(activation: ActivationBase, /, **values: Any) -> AccuracyReport:
    """Measure the value and the derivative on the CPU, against the fallback in float64.

    `values` are the activation's arguments, a single number for each parameter.
    """
    values = {name: _single(name, value) for name, value in values.items()}
    with torch.inference_mode(False), torch.enable_grad():
        measurements = [each for dtype in DTYPES for each in _measure(activation, values, dtype)]
    return AccuracyReport(activation.name, values, measurements)


def _single(name: str, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if value.numel() != 1:
        raise ValueError(
            f"check measures one value of {name} at a time, but got a tensor of shape "
            f"{tuple(value.shape)}. Pass a single number."
        )
    return value.item()


def _measure(
    activation: ActivationBase, values: dict[str, Any], dtype: torch.dtype
) -> list[Measurement]:
    # Where an input equals a rounded parameter, torch may put it on the other side of a jump
    # than float64 does, and the contract follows torch.
    settings = activation.defaults | values
    parameters: list[Any] = [settings[name] for name in activation.defaults if settings[name]]
    x = without(sample_inputs(dtype), [sign * each for each in parameters for sign in (1, -1)])

    value, first, second = _in_float64(activation, values, x)
    comparisons = {
        "value": (activation(x, **values), value, first),
        "derivative": (activation.derivative(x, **values), first, second),
    }
    return [
        Measurement(
            str(dtype).removeprefix("torch."),
            quantity,
            len(x),
            Contract(quantity, x, exact, derivative).worst_error(result.detach()),
        )
        for quantity, (result, exact, derivative) in comparisons.items()
    ]


def _in_float64(
    activation: ActivationBase, values: dict[str, Any], x: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The value and its first two derivatives."""
    wide = x.double().requires_grad_()
    value = activation(wide.detach(), **values)
    first = activation.derivative(wide, **values)
    if first.requires_grad:
        (second,) = torch.autograd.grad(first.sum(), wide, materialize_grads=True)
    else:
        second = torch.zeros_like(first)
    return value.detach(), first.detach(), second
