"""A finding, and the thresholds that trigger one."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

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
# Layer names for the root module, whose path is empty, and for the loss function.
MODEL, LOSS = "(the model)", "(the loss)"


@dataclass(frozen=True)
class Finding:
    kind: Kind
    layer: str
    severity: Severity
    # The measurement that crossed its threshold, and a sentence that states it.
    value: float
    evidence: str
    # A line of Python, where `model` is the model and `x` its input, or a comment that says what to
    # change in the model's code.
    remedy: str
    # With `monitor`, the first checked step at which the problem showed.
    step: int | None = None
    # What the remedy does, for the rules that adapt it to a trained model. Not in reports.
    erases_weights: bool = field(default=False, repr=False, compare=False)
    lowers_lr: bool = field(default=False, repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self) if each.repr}

    def __str__(self) -> str:
        since = "" if self.step is None else f" since step {self.step}"
        return f"{self.kind} at layer {self.layer}{since}. {self.evidence} Remedy: {self.remedy}"


@dataclass(frozen=True)
class Thresholds:
    """The limits beyond which `diagnose` and `monitor` give a warning."""

    # The gradient norm at the first activation, divided by that at the last.
    vanishing_gradient: float = 1e-3
    exploding_gradient: float = 1e3
    # The factor by which the activations' input RMS may grow after the first one.
    exploding: float = 100.0
    # Fractions of a layer's units, and of its inputs.
    dead_units: float = 0.5
    saturation: float = 0.7
    # The standard deviation of a layer's outputs across samples, divided by their RMS.
    collapse: float = 1e-3
    # The RMS of the model's input. Below 0.1 / input_scale it is too small.
    input_scale: float = 20.0
    # A layer with fewer samples is not checked.
    min_samples: int = 32
    # A softmax's entropy relative to uniform, and the fraction of experts that are never chosen.
    softmax_entropy: float = 0.1
    idle_experts: float = 0.5

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, int | float) or math.isnan(value) or value < 0:
                raise ValueError(f"The threshold {name} must be 0 or more, but got {value!r}.")
        for name in ("dead_units", "saturation", "softmax_entropy", "idle_experts"):
            if (share := getattr(self, name)) > 1:
                raise ValueError(f"The threshold {name} must be from 0 to 1, but got {share}.")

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
