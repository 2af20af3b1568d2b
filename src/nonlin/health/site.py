"""The running totals of one activation call site. Their memory does not grow with the data."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nonlin.formula import Formula
from nonlin.health import histogram
from nonlin.health.curve import Curve
from nonlin.health.origins import Role
from nonlin.health.sampling import SAMPLE_ELEMENTS, Sample
from nonlin.health.totals import Totals

# An input is saturated if the derivative there is below this share of its maximum.
SATURATED = 0.1


@dataclass(eq=False)
class Site:
    name: str
    # The module whose forward applies the activation, or that is the activation.
    module: str
    formula: Formula
    units: int
    roles: set[Role] = field(default_factory=set)
    sums: Totals = field(default_factory=Totals)
    # Each unit's largest input, and its value at the last two doublings of the sample count.
    max_input: np.ndarray = field(init=False)
    earlier_maxima: list[tuple[int, np.ndarray]] = field(default_factory=list)
    # The latest values of the formula's parameters, for each unit.
    parameters: list[np.ndarray] = field(default_factory=list)
    # Small batches are buffered, since updating the totals costs about the same for few rows as
    # many.
    _buffer: list[Sample] = field(default_factory=list)
    _buffered_elements: int = 0

    def __post_init__(self) -> None:
        self.max_input = np.full(self.units, -np.inf, np.float32)

    def add(self, sample: Sample) -> None:
        if self._buffer and self._buffer[0].x.shape[1] != sample.x.shape[1]:
            self.flush()
        self._buffer.append(sample)
        self._buffered_elements += sample.x.numel() + 128
        self.sums["effective samples"] += sample.effective_count
        before = self.sums["samples"]
        for part, max_input in enumerate(sample.maxima.numpy(), 1):
            self.max_input = np.maximum(self.max_input, max_input)
            count = self.sums["samples"] = before + sample.count * part // len(sample.maxima)
            if not self.earlier_maxima or count >= 2 * self.earlier_maxima[-1][0]:
                self.earlier_maxima = [*self.earlier_maxima[-1:], (count, self.max_input)]
        if self._buffered_elements >= SAMPLE_ELEMENTS:
            self.flush()

    def add_gradient(self, gradient: Tensor) -> None:
        """A hook for the activation's output."""
        if gradient is None or gradient.layout != torch.strided:
            return
        gradient = gradient.detach()
        norm = float(torch.linalg.vector_norm(gradient))
        if not 1e-12 < norm < math.inf or gradient.dtype == torch.float16:
            # The squares may have overflowed or underflowed.
            norm = float(torch.linalg.vector_norm(gradient.cpu().double()))
        if math.isfinite(norm):
            self.sums["gradients"] += 1
            self.sums["gradient"] += norm * norm
        else:
            self.sums["non-finite gradients"] += 1

    def flush(self) -> None:
        """Add the buffered samples to the totals."""
        buffered, self._buffer, self._buffered_elements = self._buffer, [], 0
        if not buffered:
            return
        columns = zip(*[(each.x, *each.parameters) for each in buffered], strict=True)
        x, *parameters = [np.concatenate([each.numpy() for each in column]) for column in columns]
        self.parameters = [each[-1, 0].copy() for each in parameters]
        with np.errstate(all="ignore"):
            self.sums.add(_sums(Curve(self.formula, parameters), self.curve, x))

    @property
    def curve(self) -> Curve:
        return Curve(self.formula, self.parameters)

    def merge(self, other: "Site") -> None:
        """Add the same site's totals from another process."""
        self.roles |= other.roles
        self.max_input = np.maximum(self.max_input, other.max_input)
        self.earlier_maxima = [
            (count + more, np.maximum(max_input, other_max))
            for (count, max_input), (more, other_max) in zip(
                self.earlier_maxima, other.earlier_maxima, strict=False
            )
        ]
        self.sums.add(other.sums)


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
        "units differ": int(not np.allclose(x[:4], x[:4, :, :1], rtol=1e-4, atol=0)),
    }
    if shape.is_bounded:
        flat = np.abs(curve.derivative(x)) <= SATURATED * shape.max_derivative
        sums["saturated"] = int((flat & (y > 0) if shape.is_rectifier else flat).sum())
    return sums
