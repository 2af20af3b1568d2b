"""What a function or a text defines: its arguments, and a formula for each way to call it."""

import itertools
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from nonlin.activations.signature import by_keyword, check_names, read_signature
from nonlin.formula import Formula, FormulaError
from nonlin.formula.calculus import derivative
from nonlin.formula.formula import X, finished
from nonlin.formula.graph import Node, constant, substitute
from nonlin.formula.rewrites import stabilise
from nonlin.formula.tracing import trace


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
        from nonlin.formula.parsing import parse

        body, defaults = parse(text)
        check_names(defaults)
        return cls._assemble(tuple(defaults), defaults, {}, {(): body})

    @classmethod
    def of_function(
        cls, function: Callable[..., Any], slope: Callable[..., Any] | None
    ) -> "Definition":
        arguments, defaults, options = read_signature(function)
        parameters = {name: Node("parameter", value=name) for name in defaults}
        bodies: dict[tuple[Any, ...], Node] = {}
        for choice in itertools.product(*options.values()):
            chosen = dict(zip(options, choice, strict=True))
            given = parameters | chosen
            try:
                body = trace(by_keyword(function), given)
            except FormulaError as error:
                if bodies:  # The defaults have passed, so this choice is the cause.
                    error.args = (f"Every choice of options is traced, {chosen} too. {error}",)
                raise
            if slope is not None:
                others = [each for p in parameters.values() for each in (p, derivative(body, p))]
                body = finished(Node("with_slopes", body, X, _stated(slope, given), *others))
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


def _stated(slope: Callable[..., Any], given: Mapping[str, Any]) -> Node:
    """The graph of a derivative that the user wrote, which may be just a number."""

    def as_tensor(input: Any, /, **arguments: Any) -> Any:
        result = by_keyword(slope)(input, **arguments)
        return input.full_like(result) if isinstance(result, numbers.Real) else result

    try:
        return trace(as_tensor, given)
    except TypeError as error:
        usage = ", ".join(["x", *given])
        raise FormulaError(f"Its derivative must be a function of ({usage}): {error}") from error
