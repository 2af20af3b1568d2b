"""The facts about one activation, as data and as text."""

import math
from dataclasses import dataclass

import numpy as np

from nonlin.activations.activation import activation
from nonlin.atlas import survey
from nonlin.atlas.notation import derivative_text, formula_text
from nonlin.atlas.subject import Subject
from nonlin.atlas.survey import Extreme
from nonlin.health import gain, moments

METHOD = (
    "Mean output and gain, 1/√E[f(z)²], are for a standard normal input z. The largest slope is "
    f"the maximum of |f′|. Bounds come from float64 samples, dense within ±{survey.NEAR} and "
    f"sparser out to ±{survey.FAR:g}. Only jumps within ±{survey.NEAR} are found. Undefined "
    "means NaN in float64, which an overflow can cause too."
)
_LONGEST_TEXT = 160


@dataclass(frozen=True)
class Facts:
    name: str
    summary: str | None
    formula: str
    derivative: str
    parameters: dict[str, float]
    assumed: list[str]
    minimum: Extreme
    maximum: Extreme
    largest_slope: Extreme
    jumps: str | None
    undefined: str | None
    mean: float | None
    gain: float | None
    aliases: list[str]
    source: str | None

    @classmethod
    def of(cls, subject: Subject) -> "Facts":
        def steepness(x: np.ndarray) -> np.ndarray:
            # The derivative of log(x) has a value at -1, but the function is undefined there.
            return np.where(np.isnan(subject.value(x)), np.nan, np.abs(subject.derivative(x)))

        return cls(
            subject.name,
            subject.summary,
            formula_text(subject.function),
            derivative_text(subject.function),
            subject.values,
            list(subject.assumed),
            survey.lowest(subject.value),
            survey.highest(subject.value),
            survey.highest(steepness),
            survey.jumps(subject.value),
            survey.undefined(subject.value),
            *_mean_and_gain(subject),
            list(subject.function.aliases),
            subject.source,
        )

    def in_words(self) -> dict[str, str]:
        """The text of each fact by its label, without the facts that do not apply."""
        values = ", ".join(f"{name} = {value:g}" for name, value in self.parameters.items())
        if self.assumed:
            values += f" (an example: there is no default for {' or '.join(self.assumed)})"
        slope = _bound(self.largest_slope, "unbounded", "approaches")
        if self.jumps and math.isfinite(self.largest_slope.value):
            slope += ", excluding jumps"
        low, high = _number(self.minimum.value), _number(self.maximum.value)
        no_moments = "not found: E[f(z)²] is undefined or does not converge"
        no_gain = no_moments if self.mean is None else "none: the output is 0"
        words = {
            "about": self.summary,
            "formula": _truncated(self.formula),
            "derivative": _truncated(self.derivative),
            "parameters": values,
            "undefined": self.undefined and f"for {self.undefined}",
            "jumps": self.jumps and f"at {self.jumps}",
            "range": "none" if math.isnan(self.minimum.value) else f"{low} to {high}",
            "minimum": _bound(self.minimum, "none", "none; approaches"),
            "largest slope": slope,
            "mean output": no_moments if self.mean is None else _number(self.mean),
            "gain": no_gain if self.gain is None else f"{self.gain:.6g}",
            "aliases": ", ".join(self.aliases),
            "source": self.source,
        }
        return {label: text for label, text in words.items() if text}


def _mean_and_gain(subject: Subject) -> tuple[float | None, float | None]:
    # With the values folded in, no parameter's name can clash with an argument of `moments`.
    fixed = activation(lambda x: subject.function(x, **subject.values))
    try:
        found = moments(fixed)
    except ValueError:
        return None, None
    # The mean of an odd function is 0, apart from the integration error.
    mean = 0.0 if abs(found.mean) < 1e-9 * math.sqrt(found.mean_square) else found.mean
    return mean, gain(fixed) if found.mean_square else None


def _number(value: float) -> str:
    return f"{value + 0.0:.4g}".replace("inf", "∞")


def _bound(extreme: Extreme, if_infinite: str, if_limit: str) -> str:
    if not math.isfinite(extreme.value):
        return "none" if math.isnan(extreme.value) else if_infinite
    text = f"{_number(extreme.value)} {extreme.where}"
    return text if extreme.reached else f"{if_limit} {text}"


def _truncated(text: str) -> str:
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"{text[: _LONGEST_TEXT // 2]}... (--json has all {len(text):,} characters)"
