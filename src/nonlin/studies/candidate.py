"""An activation to be compared: plain or gated, with fixed or learned parameters."""

import functools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from nonlin.activations.activation import Activation, activation
from nonlin.activations.module import ActivationModule, is_plain_module
from nonlin.activations.registry import GATES, get
from nonlin.health import gain
from nonlin.studies.checks import count, listed
from nonlin.studies.fingerprint import fingerprint

_PREFIX = re.compile(r"(gated|learned)\s+(?=[\w(-])", re.IGNORECASE)
_PRELU_START = 0.25


@dataclass(frozen=True, eq=False)
class Candidate:
    name: str
    activation: Activation
    gated: bool = False
    # Parameters and options that differ from the defaults.
    values: dict[str, Any] = field(default_factory=dict)
    # The parameters that train: one value for each layer.
    learned: tuple[str, ...] = ()
    # The module that was given, if one was. A user's function gets a copy.
    original: torch.nn.Module | None = None
    # Why that module is not a formula, if it is not. Then only a user's function can train it.
    trace_error: str | None = None

    @property
    def start(self) -> dict[str, Any]:
        """The initial values of all parameters."""
        return self.activation.defaults | self.values

    @functools.cached_property
    def gain(self) -> float:
        """Gating does not change the gain, since the other factor has a mean square of 1."""
        return gain(self.activation, **self.start)

    @functools.cached_property
    def definition(self) -> str:
        """What it computes, so that a store can tell two candidates with the same name apart."""
        if self.trace_error is not None:
            return json.dumps({"module": fingerprint(self.original)})
        parts = {"gated": self.gated, "learned": self.learned, "values": self.values}
        return json.dumps({"formula": self.activation.text, **parts}, sort_keys=True)

    def module(self) -> ActivationModule:
        return self.activation.module(learn=self.learned, **self.values)


def as_candidates(given: Any) -> list[Candidate]:
    """A candidate for each item of a list, or of a mapping from names."""
    if isinstance(given, Mapping):
        found = [replace(candidate(each), name=str(name)) for name, each in given.items()]
    else:
        found = [candidate(each) for each in listed(given)]
    count("The number of activations", len(found), 2, 200)
    named: dict[str, Candidate] = {}
    for each in found:
        name, copy = each.name, 1
        while name in named:
            name = f"{each.name} #{(copy := copy + 1)}"
        named[name] = replace(each, name=name)
    return list(named.values())


def candidate(given: Any) -> Candidate:
    if isinstance(given, torch.nn.Module):
        try:
            return replace(_read(given), original=given)
        except ValueError as error:
            name = given.activation.name if is_plain_module(given) else type(given).__name__
            return Candidate(name, get("identity"), original=given, trace_error=str(error))
    found = _read(given)
    for name, value in found.start.items():
        if value is None:
            raise ValueError(
                f"{found.name} has no default for {name}. Give a value, as in "
                f"nonlin.get({found.activation.name!r}).module({name}=1.0)."
            )
    return found


def _read(given: Any) -> Candidate:
    if isinstance(given, str):
        return _from_text(given.strip())
    if is_plain_module(given):
        return _from_module(given)
    if getattr(given, "__func__", None) is Activation.gated:
        return Candidate(f"gated {given.__self__.name}", given.__self__, gated=True)
    if getattr(given, "__module__", None) == "nonlin.activations.gated":
        return _from_text(given.__name__)
    if given is get("prelu"):
        return _from_text("prelu")
    if isinstance(given, type) or not callable(given):
        raise ValueError(
            f"An activation is a name, a formula's text, a function or a module, got {given!r}."
        )
    made = activation(given)
    return Candidate(made.name, made)


def _from_text(text: str) -> Candidate:
    if text.lower() in GATES:
        return Candidate(text, get(GATES[text.lower()]), gated=True)
    if prefix := _PREFIX.match(text):
        rest = replace(_from_text(text[prefix.end() :]), name=text)
        if prefix[1].lower() == "gated":
            return replace(rest, gated=True)
        if not rest.activation.defaults:
            raise ValueError(f"{text!r} has no parameter to learn.")
        return replace(rest, learned=tuple(rest.activation.defaults))
    if (found := get(text)) is get("prelu"):
        return Candidate(text, found, values={"weight": _PRELU_START}, learned=("weight",))
    return Candidate(text, found)


def _from_module(module: ActivationModule) -> Candidate:
    function, values = module.activation, {}
    default_values = function.defaults | {name: each[0] for name, each in function.options.items()}
    for name in [name for name in default_values if name != "training"]:
        value = getattr(module, name)
        if isinstance(value, torch.Tensor) and value.numel() > 1:
            raise ValueError(
                f"{function.name} has a {name} for each channel, but the widths here vary. "
                "Leave out channels, for one value in each layer."
            )
        if (value := value.item() if isinstance(value, torch.Tensor) else value) != default_values[
            name
        ]:
            values[name] = value
    learned = tuple(name for name, _ in module.named_parameters())
    arguments = ", ".join(f"{name}={value}" for name, value in values.items())
    name = "learned " * bool(learned) + function.name + (f"({arguments})" if values else "")
    return Candidate(name, function, values=values, learned=learned)
