"""A finding, and the thresholds that decide on one."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Literal

from nonlin.formula.errors import suggestion

type Kind = Literal[
    "non_finite",
    "input_scale",
    "exploding",
    "dead_units",
    "saturation",
    "vanishing_gradient",
    "collapse",
    "no_gradient",
    "output_activation",
    "huge_logits",
    "softmax_collapse",
    "idle_experts",
    "evaluation_mode",
    "unused_activation",
]
type Severity = Literal["info", "warning", "error"]
SEVERITIES: tuple[Severity, ...] = ("info", "warning", "error")


@dataclass(frozen=True)
class Finding:
    kind: Kind
    layer: str
    severity: Severity
    # The figure that crossed its threshold, and a sentence that gives it.
    value: float
    evidence: str
    # A line of Python, in which `model` is the model and `x` its input, or a comment on its code.
    remedy: str
    # Under `monitor`, the first checked step that showed it coming.
    step: int | None = None

    def __str__(self) -> str:
        since = "" if self.step is None else f" since step {self.step}"
        return f"{self.kind} at layer {self.layer}{since}. {self.evidence} Remedy: {self.remedy}"


@dataclass(frozen=True)
class Thresholds:
    """Beyond these, a finding is a warning."""

    # The gradient at the first activation over that at the last.
    vanishing_gradient: float = 1e-3
    exploding_gradient: float = 1e3
    # The growth of the signal from the first activation on.
    exploding: float = 100.0
    # The share of a layer's units, and of its inputs.
    dead_units: float = 0.5
    saturation: float = 0.7
    # The spread across samples over the signal's size.
    collapse: float = 1e-3
    # The size of the model's input. Below a tenth of the inverse it is too small.
    input_scale: float = 20.0
    # With fewer, a site is not judged.
    min_samples: int = 32
    # A softmax's entropy over that of an even spread, and the share of experts that are not chosen.
    softmax_entropy: float = 0.1
    idle_experts: float = 0.5

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, int | float) or math.isnan(value) or value < 0:
                raise ValueError(f"The threshold {name} must be 0 or more, but got {value!r}.")
        for name in ("dead_units", "saturation", "softmax_entropy", "idle_experts"):
            if (share := getattr(self, name)) > 1:
                raise ValueError(f"The threshold {name} is a share from 0 to 1, but got {share}.")

    @classmethod
    def of(cls, given: "Thresholds | Mapping[str, float] | None") -> "Thresholds":
        if isinstance(given, Thresholds):
            return given
        known = [each.name for each in fields(cls)]
        for name in given or ():
            if name not in known:
                raise ValueError(
                    f"No threshold is called {name!r}.{suggestion(name, known)} "
                    f"They are: {', '.join(known)}."
                )
        return cls(**(given or {}))  # type: ignore[arg-type]
