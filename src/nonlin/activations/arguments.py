"""Matching a call's arguments to an activation's definition."""

import inspect
import numbers
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nonlin.activations import arrays
from nonlin.activations.definition import Definition, Forms
from nonlin.formula.errors import suggestion
from nonlin.formula.traced import Traced

_TENSOR_LIKE = (Tensor, Traced, torch.fx.Proxy)


class Bound(NamedTuple):
    """A call's arguments after checking: the formulas that they select, and the parameters."""

    forms: Forms
    # One for each parameter, or none if the formulas have the defaults folded in.
    values: list[Any]
    inplace: bool


class Arguments:
    def __init__(self, name: str, definition: Definition) -> None:
        self._name, self._definition = name, definition
        self._names = (*definition.arguments, "inplace")

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any], inplace: bool) -> Bound:
        definition = self._definition
        given = dict(zip(self._names, args))  # noqa: B905
        for name in kwargs:
            if name not in self._names or name in given:
                raise self._unexpected(name)
        if len(args) > len(self._names):
            raise TypeError(f"{self._usage()} got {len(args) + 1} arguments.")
        given.update(kwargs)

        choice = tuple([self._option(name, given) for name in definition.options])
        defaults = definition.defaults
        values = [self._parameter(name, given.get(name, defaults[name])) for name in defaults]
        inplace = inplace or given.get("inplace", False)
        if are_numbers(values) and values == list(defaults.values()):
            return Bound(definition.folded[choice], [], inplace)
        return Bound(definition.general[choice], values, inplace)

    def signature(self) -> inspect.Signature:
        kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
        defaults = {name: v for name, v in self._definition.defaults.items() if v is not None}
        defaults |= {name: choices[0] for name, choices in self._definition.options.items()}
        defaults |= {"inplace": False}
        names = ("input", *self._names)
        return inspect.Signature(
            [inspect.Parameter(name, kind, default=defaults.get(name, empty)) for name in names],
            __validate_parameters__=False,
        )

    def _option(self, name: str, given: dict[str, Any]) -> Any:
        choices = self._definition.options[name]
        value = given.get(name, choices[0])
        if value not in choices:
            raise ValueError(f"{self._name}: {name} must be one of {choices}, but got {value!r}.")
        return value

    def _parameter(self, name: str, value: Any) -> Any:
        if type(value) is float or isinstance(value, _TENSOR_LIKE):
            return value
        if isinstance(value, np.ndarray):
            return arrays.as_tensor(value)
        if isinstance(value, numbers.Real):
            return float(value)
        got = "nothing" if value is None else f"{type(value).__name__} {value!r:.40}"
        raise TypeError(f"{self._usage()} needs a number or a tensor for {name}, but got {got}.")

    def _usage(self) -> str:
        return f"{self._name}{self.signature()}"

    def _unexpected(self, name: str) -> TypeError:
        if name in self._names:
            return TypeError(f"{self._usage()} got {name} twice.")
        return TypeError(f"{self._usage()} takes no {name!r}.{suggestion(name, self._names)}")


def are_numbers(values: list[Any]) -> bool:
    return all(isinstance(value, float) for value in values)
