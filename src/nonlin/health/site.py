"""The running totals of one place where an activation is applied. Their size is fixed."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nonlin.formula import Formula
from nonlin.health import histogram
from nonlin.health.curve import Curve
from nonlin.health.sampling import SAMPLE_ELEMENTS, Sample

# A slope below this share of the peak is saturated.
SATURATED = 0.1


@dataclass(eq=False)
class Site:
    name: str
    # The module whose forward applies the activation, or that is the activation.
    module: str
    formula: Formula
    units: int
    # Any of "gate": its output multiplies other data; "normalised": a norm comes before it;
    # "inner": a layer with weights comes after it; "recurrent": it is inside such a layer;
    # "unused": no call has taken its output.
    roles: set[str] = field(default_factory=set)
    sums: dict[str, Any] = field(default_factory=Counter)
    # Each unit's largest input and, with the count of samples then, what it was at each doubling.
    peak: np.ndarray = field(init=False)
    earlier_peaks: list[tuple[int, np.ndarray]] = field(default_factory=list)
    # The latest values of the formula's parameters, for each unit.
    parameters: list[np.ndarray] = field(default_factory=list)
    # Small batches wait here, since the totals cost much the same for few rows as for many.
    _waiting: list[Sample] = field(default_factory=list)
    _waiting_elements: int = 0

    def __post_init__(self) -> None:
        self.peak = np.full(self.units, -np.inf, np.float32)

    def add(self, sample: Sample) -> None:
        if self._waiting and self._waiting[0].x.shape[1] != sample.x.shape[1]:
            self.fold()
        self._waiting.append(sample)
        self._waiting_elements += sample.x.numel() + 128
        self.sums["worth"] += sample.worth
        before = self.sums["samples"]
        for part, peak in enumerate(sample.peaks.numpy(), 1):
            self.peak = np.maximum(self.peak, peak)
            count = self.sums["samples"] = before + sample.count * part // len(sample.peaks)
            if not self.earlier_peaks or count >= 2 * self.earlier_peaks[-1][0]:
                self.earlier_peaks = [*self.earlier_peaks[-1:], (count, self.peak)]
        if self._waiting_elements >= SAMPLE_ELEMENTS:
            self.fold()

    def add_gradient(self, gradient: Tensor) -> None:
        """A hook for the activation's output."""
        if gradient is None or gradient.layout != torch.strided:
            return
        gradient = gradient.detach()
        norm = float(torch.linalg.vector_norm(gradient))
        if not 1e-12 < norm < math.inf or gradient.dtype == torch.float16:
            # The squares may have left the range.
            norm = float(torch.linalg.vector_norm(gradient.cpu().double()))
        if math.isfinite(norm):
            self.sums["gradients"] += 1
            self.sums["gradient"] += norm * norm
        else:
            self.sums["non-finite gradients"] += 1

    def fold(self) -> None:
        """Take the waiting samples into the totals."""
        waiting, self._waiting, self._waiting_elements = self._waiting, [], 0
        if not waiting:
            return
        columns = zip(*[(each.x, *each.parameters) for each in waiting], strict=True)
        x, *parameters = [np.concatenate([each.numpy() for each in column]) for column in columns]
        self.parameters = [each[-1, 0].copy() for each in parameters]
        with np.errstate(all="ignore"):
            self._increase(_sums(Curve(self.formula, parameters), self.curve, x))

    @property
    def curve(self) -> Curve:
        return Curve(self.formula, self.parameters)

    def merge(self, other: "Site") -> None:
        """Take in the same site's totals from another process."""
        self.roles |= other.roles
        self.peak = np.maximum(self.peak, other.peak)
        self.earlier_peaks = [
            (count + more, np.maximum(peak, other_peak))
            for (count, peak), (more, other_peak) in zip(
                self.earlier_peaks, other.earlier_peaks, strict=False
            )
        ]
        self._increase(other.sums)

    def _increase(self, sums: dict[str, Any]) -> None:
        for name, value in sums.items():
            self.sums[name] = self.sums[name] + value


def _sums(curve: Curve, per_unit: Curve, x: np.ndarray) -> dict[str, Any]:
    shape, y = per_unit.shape, curve(x)
    wide_x, wide_y = x.astype(float), y.astype(float)
    deviations = wide_y - wide_y.mean(0)
    sums = {
        "rows": x.shape[0] * x.shape[1],
        "histogram": histogram.count(x),
        "x": wide_x.sum((0, 1)),
        "x²": np.einsum("rpu,rpu->u", wide_x, wide_x),
        "|y|": np.abs(y).sum((0, 1), dtype=float),
        "y²": np.einsum("rpu,rpu->", wide_y, wide_y),
        "firing": (y > np.float32(shape.rest)).sum((0, 1)),
        "deviations²": np.einsum("rpu,rpu->", deviations, deviations),
        "degrees of freedom": (x.shape[0] - 1) * x.shape[1],
        "unlike units": int(not np.allclose(x[:4], x[:4, :, :1], rtol=1e-4, atol=0)),
    }
    if shape.is_bounded:
        flat = np.abs(curve.slope(x)) <= SATURATED * shape.peak_slope
        sums["saturated"] = int((flat & (y > 0) if shape.is_rectifier else flat).sum())
    return sums
