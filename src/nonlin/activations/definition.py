"""What a function or a text defines: its arguments, and a formula for each way to call it."""

import inspect
import itertools
import math
import numbers
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from nonlin.formula import Formula, FormulaError
from nonlin.formula.calculus import derivative
from nonlin.formula.formula import X
from nonlin.formula.graph import Node, constant, substitute
from nonlin.formula.parsing import parse
from nonlin.formula.rewrites import stabilise
from nonlin.formula.tracing import trace

MAX_VARIANTS = 32

_RESERVED = frozenset({"x", "input", "inplace"})


@dataclass(frozen=True)
class Forms:
    """A value and its slope, as formulas of the same variables."""

    value: Formula
    slope: Formula

    @classmethod
    def of(cls, body: Node, parameters: list[Node]) -> "Forms":
        value = Formula([X, *parameters], [body])
        return cls(value, value.slope())


@dataclass(frozen=True)
class Definition:
    # Every argument after the input, in order.
    arguments: tuple[str, ...]
    # Parameters are numbers or tensors at run time. None stands for no default.
    defaults: dict[str, float | None]
    # Options choose between formulas. The first choice is the default.
    options: dict[str, tuple[Any, ...]]
    # For each combination of options: with the parameters as variables, and with their defaults.
    general: dict[tuple[Any, ...], Forms]
    folded: dict[tuple[Any, ...], Forms]

    @classmethod
    def of_text(cls, text: str) -> "Definition":
        body, defaults = parse(text)
        _check_names(defaults)
        return cls._assemble(tuple(defaults), defaults, {}, {(): body})

    @classmethod
    def of_function(
        cls, function: Callable[..., Any], slope: Callable[..., Any] | None
    ) -> "Definition":
        arguments, defaults, options = _read_signature(function)
        parameters = {name: Node("parameter", value=name) for name in defaults}
        bodies = {}
        for choice in itertools.product(*options.values()):
            given = parameters | dict(zip(options, choice, strict=True))
            body = trace(function, given)
            if slope is not None:
                others = [each for p in parameters.values() for each in (p, derivative(body, p))]
                body = Node("with_slopes", body, X, trace(slope, given), *others)
            bodies[choice] = body
        return cls._assemble(arguments, defaults, options, bodies)

    @classmethod
    def _assemble(
        cls,
        arguments: tuple[str, ...],
        defaults: dict[str, float | None],
        options: dict[str, tuple[Any, ...]],
        bodies: Mapping[tuple[Any, ...], Node],
    ) -> "Definition":
        parameters = [Node("parameter", value=name) for name in defaults]
        general = {choice: Forms.of(body, parameters) for choice, body in bodies.items()}
        known = {p: constant(v) for p in parameters if (v := defaults[p.value]) is not None}
        folded = general if not parameters else {}
        if parameters and len(known) == len(parameters):
            folded = {c: Forms.of(stabilise(substitute(b, known)), []) for c, b in bodies.items()}
        return cls(arguments, defaults, options, general, folded)


def _read_signature(
    function: Callable[..., Any],
) -> tuple[tuple[str, ...], dict[str, float | None], dict[str, tuple[Any, ...]]]:
    if not callable(function):
        raise TypeError(f"An activation is made from a function, but got {function!r}.")
    try:
        _, *declared = inspect.signature(function).parameters.values()
    except ValueError:  # torch's C functions have no signature, and take the input alone.
        declared = []
    defaults: dict[str, float | None] = {}
    options: dict[str, tuple[Any, ...]] = {}
    for each in declared:
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) or each.name == "inplace":
            continue
        if isinstance(each.default, bool | str):
            options[each.name] = _choices(function, each)
        elif isinstance(each.default, numbers.Real):
            defaults[each.name] = float(each.default)
        elif each.default is each.empty:
            defaults[each.name] = None
        else:
            raise FormulaError(
                f"The default of {each.name} is {each.default!r}. Give a parameter a number as "
                "its default, and an option a bool or a string."
            )
    _check_names(defaults | options)
    if math.prod(map(len, options.values())) > MAX_VARIANTS:
        raise FormulaError(f"Its options combine in more than {MAX_VARIANTS} ways.")
    return tuple(e.name for e in declared if e.name in defaults | options), defaults, options


def _choices(function: Callable[..., Any], option: inspect.Parameter) -> tuple[Any, ...]:
    if isinstance(option.default, bool):
        return option.default, not option.default
    listed = typing.get_args(typing.get_type_hints(function).get(option.name))
    if option.default not in listed:
        raise FormulaError(
            f"List the choices of the option {option.name}, as in "
            f"`{option.name}: Literal[{option.default!r}, ...] = {option.default!r}`."
        )
    return option.default, *[choice for choice in listed if choice != option.default]


def _check_names(arguments: Mapping[str, Any]) -> None:
    if taken := sorted(_RESERVED & arguments.keys()):
        raise FormulaError(f"A parameter cannot be called {taken[0]!r}. Give it another name.")
