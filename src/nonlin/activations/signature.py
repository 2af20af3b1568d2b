"""Reading a function's arguments as an input, parameters and options."""

import functools
import inspect
import math
import numbers
import sys
import typing
from collections.abc import Callable, Collection
from typing import Any, Literal, NamedTuple

from nonlin.formula import FormulaError

MAX_PARAMETERS = 32
MAX_VARIANTS = 32

# The last three stand for numbers in a formula's text.
_RESERVED = frozenset({"x", "input", "inplace", "inf", "nan", "row_length"})


class Signature(NamedTuple):
    arguments: tuple[str, ...]
    defaults: dict[str, float | None]
    options: dict[str, tuple[Any, ...]]


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """`inspect.signature`, even if an annotation names what only a type checker imports."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def read_signature(function: Callable[..., Any]) -> Signature:
    defaults: dict[str, float | None] = {}
    options: dict[str, tuple[Any, ...]] = {}
    declared = [each for each in _after_input(function) if each.name != "inplace"]
    for each in declared:
        if choices := _choices(function, each):
            options[each.name] = choices
        elif isinstance(each.default, numbers.Real):
            defaults[each.name] = float(each.default)
        elif each.default is each.empty:
            defaults[each.name] = None
        elif isinstance(each.default, str):
            raise FormulaError(
                f"List the choices of the option {each.name}, as in "
                f"`{each.name}: Literal[{each.default!r}, ...] = {each.default!r}`."
            )
        else:
            raise FormulaError(
                f"The default of {each.name} is {each.default!r}. Give a parameter a number as "
                "its default, and an option a bool or a Literal."
            )
    check_names([*defaults, *options])
    if math.prod(map(len, options.values())) > MAX_VARIANTS:
        raise FormulaError(f"Its options combine in more than {MAX_VARIANTS} ways.")
    return Signature(tuple(each.name for each in declared), defaults, options)


def check_names(names: Collection[str]) -> None:
    if taken := sorted(_RESERVED.intersection(names)):
        raise FormulaError(f"A parameter cannot be called {taken[0]!r}. Give it another name.")
    if len(names) > MAX_PARAMETERS:
        raise FormulaError(f"It has {len(names)} parameters, and the limit is {MAX_PARAMETERS}.")


def by_keyword(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` to take every argument after the input by keyword, with inplace=False."""
    declared = _after_input(function)
    positional = [each.name for each in declared if each.kind is each.POSITIONAL_ONLY]
    fixed = {each.name: False for each in declared if each.name == "inplace"}

    def call(input: Any, /, **arguments: Any) -> Any:
        arguments |= fixed
        return function(input, *[arguments.pop(name) for name in positional], **arguments)

    return call


def _after_input(function: Callable[..., Any]) -> list[inspect.Parameter]:
    if not callable(function):
        raise TypeError(f"An activation is made from a function, but got {function!r:.60}.")
    try:
        declared = list(signature_of(function).parameters.values())
    except ValueError:  # torch's C functions have no signature, and take the input alone.
        return []
    if not declared:
        raise FormulaError("It takes no arguments. The first one is the input.")
    return [e for e in declared[1:] if e.kind not in (e.VAR_POSITIONAL, e.VAR_KEYWORD)]


def _choices(function: Callable[..., Any], argument: inspect.Parameter) -> tuple[Any, ...]:
    """The values of an option, default first. Empty if the argument is not an option."""
    default = argument.default
    if isinstance(default, bool):
        return default, not default
    hint = _annotation(function, argument)
    if typing.get_origin(hint) is Literal and default in typing.get_args(hint):
        return default, *[choice for choice in typing.get_args(hint) if choice != default]
    is_bound = isinstance(function, functools.partial) and argument.name in function.keywords
    return (default,) if is_bound and isinstance(default, str) else ()


def _annotation(function: Callable[..., Any], argument: inspect.Parameter) -> Any:
    hint = argument.annotation
    if isinstance(hint, typing.TypeAliasType):
        return hint.__value__
    if isinstance(hint, typing.ForwardRef):
        hint = hint.__forward_arg__
    if not isinstance(hint, str) or "Literal" not in hint:
        return hint

    # Resolved alone: the other annotations may name what only a type checker imports.
    def alone() -> None: ...

    alone.__annotations__ = {"it": hint}
    owner = inspect.unwrap(getattr(function, "func", function))
    names = {"Literal": Literal, **getattr(owner, "__globals__", {})}
    return typing.get_type_hints(alone, names)["it"]
