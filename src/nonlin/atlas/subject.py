"""From a name or a formula to a function of one input, with a value for each parameter."""

import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from nonlin.activations import gated, norms, random, softmaxes
from nonlin.activations.activation import Activation, activation
from nonlin.activations.module import ActivationModule, is_plain_module
from nonlin.activations.registry import GATES, get
from nonlin.formula.errors import suggestion

type Shown = str | Activation | Callable[..., Any]

# Example values for parameters without a default. Any other such parameter gets 1.
_EXAMPLES = {("prelu", "weight"): 0.25, ("threshold", "value"): 0.0}
_NOT_POINTWISE = (gated, norms, random, softmaxes)
_CITATION = re.compile(r"[A-Z]\w+(?:(?:, | and )(?:[A-Z]\w+|others))*(?: et al\.)? \(\d{4}\)")


@dataclass(frozen=True)
class Subject:
    """An activation to show, with a value for each of its parameters."""

    name: str
    function: Activation
    values: dict[str, float]
    # The parameters that have no default and were not given, so that their values are examples.
    assumed: tuple[str, ...] = ()
    summary: str | None = None
    source: str | None = None

    def value(self, x: np.ndarray) -> np.ndarray:
        return self.function(x, **self.values)

    def derivative(self, x: np.ndarray) -> np.ndarray:
        return self.function.derivative(x, **self.values)

    def at(self, values: Mapping[str, float]) -> "Subject":
        """A copy with these parameter values. Unknown names are ignored."""
        own = {name: values.get(name, usual) for name, usual in self.values.items()}
        assumed = tuple(name for name in self.assumed if name not in values)
        return replace(self, values=own, assumed=assumed)


def find(name: Shown) -> Subject:
    """Resolve a gated unit's name, a pointwise function or module, or a `nonlin.get` argument."""
    if is_plain_module(name):
        return _of_module(name)
    if getattr(name, "__module__", None) in [each.__name__ for each in _NOT_POINTWISE]:
        name = getattr(name, "__name__", name)
    if isinstance(name, str) and name.strip().lower() in GATES:
        return _gated(name.strip().lower())
    for module in _NOT_POINTWISE:
        if getattr(vars(module).get(str(name)), "__module__", None) == module.__name__:
            raise ValueError(f"{name} is not a function of one number, so it has no curve to show.")
    function = activation(name) if callable(name) else get(name)
    function.require_pointwise("show")
    values = {
        parameter: _EXAMPLES.get((function.name, parameter), 1.0) if default is None else default
        for parameter, default in function.defaults.items()
    }
    assumed = tuple(parameter for parameter in values if function.defaults[parameter] is None)
    return Subject(function.name, function, values, assumed, *_summary_and_source(function.__doc__))


def find_all(names: Sequence[Shown], values: Mapping[str, float]) -> list[Subject]:
    """Resolve each name. Each of `values` applies to every subject that has that parameter."""
    subjects = list(map(find, names))
    known = {parameter for subject in subjects for parameter in subject.values}
    for name, value in values.items():
        if name not in known:
            raise ValueError(f"No activation has a parameter {name!r}.{suggestion(name, known)}")
        if not math.isfinite(value):
            raise ValueError(f"{name} must be finite, but got {value}.")
    return [subject.at(values) for subject in subjects]


def _of_module(module: ActivationModule) -> Subject:
    """A module's activation with its current parameter values, learned or fixed."""
    function = module.activation
    values = {name: getattr(module, name) for name in function.defaults}
    if any(isinstance(value, Tensor) and value.numel() > 1 for value in values.values()):
        raise ValueError(f"This {function.name} has per-channel parameters, so no single curve.")
    numbers = {
        k: value.item() if isinstance(value, Tensor) else value for k, value in values.items()
    }
    options = {name: getattr(module, name) for name in function.options if name != "training"}
    if any(value != function.options[name][0] for name, value in options.items()):
        chosen = ", ".join(f"{k}={value!r}" for k, value in (numbers | options).items())
        fixed = activation(lambda x: function(x, **options, **numbers))
        return replace(find(fixed), name=f"{function.name}({chosen})")
    return find(function).at(numbers)


def _gated(name: str) -> Subject:
    gate = GATES[name]
    source = "Dauphin et al. (2016)" if name in ("bilinear", "glu") else "Shazeer (2020)"
    unit = get(f"a = 1; b = 1; {gate}(a * x) * (b * x)")
    summary = f"{gate}(gate) · up, as a unit of one input: gate = a x and up = b x."
    return replace(find(unit), name=name, summary=summary, source=source)


def _summary_and_source(doc: str | None) -> tuple[str | None, str | None]:
    """A docstring's first line without its closing citation, and the last citation in it."""
    if not doc or not doc.strip():
        return None, None
    summary = inspect.cleandoc(doc).splitlines()[0]
    if not (citations := _CITATION.findall(doc)):
        return summary, None
    return summary.replace(f". {citations[-1]}.", "."), citations[-1]
