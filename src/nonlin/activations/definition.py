"""An activation's definition: its arguments, and a formula for each combination of options."""

import itertools
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from nonlin.activations.signature import by_keyword, check_names, read_signature
from nonlin.formula import Formula, FormulaError
from nonlin.formula.calculus import derivative
from nonlin.formula.formula import X, check_and_stabilise
from nonlin.formula.graph import ZERO, Node, constant, substitute, variables
from nonlin.formula.reductions import COUNT, varies_along_rows
from nonlin.formula.rewrites import stabilise
from nonlin.formula.tracing import trace

# The derivative with respect to the input, or a dict of derivatives by "x" or a parameter's name.
type Derivatives = Callable[..., Any] | Mapping[str, Callable[..., Any]]


@dataclass(frozen=True)
class Forms:
    """An activation's value and its derivative, as formulas of the same variables."""

    value: Formula
    # The derivative, or None if the value reduces along rows. Pickles store this field's name.
    slope: Formula | None

    @classmethod
    def of(cls, body: Node, parameters: list[Node]) -> "Forms":
        value = Formula([X, *parameters], [body])
        if not value.reduces and COUNT not in variables(body):
            return cls(value, value.derivative())
        if not value.reduces or not varies_along_rows(body):
            raise FormulaError(
                "It must combine a row's statistics with its elements, as in "
                "x / x.norm(dim=-1, keepdim=True)."
            )
        return cls(value, None)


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
        cls, function: Callable[..., Any], derivatives: Derivatives | None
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
            if derivatives is not None:
                body = _with_derivatives(body, derivatives, parameters, given)
            bodies[choice] = body
        return cls._assemble(arguments, defaults, options, bodies)

    def is_learnable(self, name: str, options: Mapping[str, Any]) -> bool:
        """False if the derivative with respect to this parameter is zero everywhere."""
        formula = self.general[tuple(options.get(n, c[0]) for n, c in self.options.items())].value
        parameter = Node("parameter", value=name)
        return formula.reduces or derivative(formula.body, parameter) is not ZERO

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


def _with_derivatives(
    body: Node, stated: Derivatives, parameters: dict[str, Node], given: Mapping[str, Any]
) -> Node:
    """Attach the user's derivatives to a graph. Any that are not given are derived as usual."""
    named = {"x": X, **parameters}
    functions = stated if isinstance(stated, Mapping) else {"x": stated}
    for name in functions.keys() - named.keys():
        raise FormulaError(
            f"A derivative is stated for {name!r}, which is none of {', '.join(named)}."
        )
    derivatives = {name: _trace_derivative(function, given) for name, function in functions.items()}
    if Formula([], [body, *derivatives.values()]).reduces:
        raise FormulaError(
            "Only a pointwise formula can state a derivative. Make that part an activation of its "
            "own, and call it here."
        )
    pairs = [
        (v, derivatives[n] if n in derivatives else derivative(body, v)) for n, v in named.items()
    ]
    return check_and_stabilise(Node("with_slopes", body, *itertools.chain(*pairs)))


def _trace_derivative(function: Callable[..., Any], given: Mapping[str, Any]) -> Node:
    """The graph of a derivative that the user wrote, which may be just a number."""

    def as_tensor(input: Any, /, **arguments: Any) -> Any:
        result = by_keyword(function)(input, **arguments)
        return input.full_like(result) if isinstance(result, numbers.Real) else result

    try:
        return trace(as_tensor, given)
    except TypeError as error:
        usage = ", ".join(["x", *given])
        raise FormulaError(f"Its derivative must be a function of ({usage}): {error}") from error
