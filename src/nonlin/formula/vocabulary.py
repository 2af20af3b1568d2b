"""The functions that a formula may call, under torch's names, in terms of the primitives."""

import math
from collections.abc import Callable
from typing import Any

from nonlin.formula.errors import FormulaError
from nonlin.formula.graph import CONDITIONS, ONE, ZERO, Node, is_nan, where
from nonlin.formula.primitives import PRIMITIVES, sign


def as_number(node: Node) -> Node:
    """A condition used in arithmetic counts as 1 or 0."""
    return where(node, 1, 0) if node.op in CONDITIONS else node


def as_condition(node: Node) -> Node:
    match node:
        case Node("where", (condition, a, b)) if a is ONE and b is ZERO:
            return condition
    return node if node.op in CONDITIONS else ~node.equals(0)


def _primitive(name: str) -> Callable[..., Node]:
    return {
        1: lambda input: Node(name, input),
        2: lambda input, other: Node(name, input, other),
        3: lambda input, low, high: Node(name, input, low, high),
    }[PRIMITIVES[name].arity]


def _clamp(input: Node, min: Node | None = None, max: Node | None = None) -> Node:
    if min is None and max is None:
        raise FormulaError("clamp needs min, max or both.")
    raised = input if min is None else Node("clamp_min", input, min)
    return raised if max is None else Node("clamp_max", raised, max)


def _extreme(name: str) -> Callable[..., Node]:
    def extreme(input: Node, other: Node | None = None, **reduction: Any) -> Node:
        if other is None or reduction:
            raise FormulaError(
                f"{name[:3]} over a tensor is not pointwise. Use torch.{name}(a, b)."
            )
        return Node(name, input, other)

    return extreme


def _divide(input: Node, other: Node, rounding_mode: str | None = None) -> Node:
    if rounding_mode not in (None, "floor", "trunc"):
        raise FormulaError(f"rounding_mode is 'floor', 'trunc' or None, not {rounding_mode!r}.")
    return FUNCTIONS[rounding_mode](input / other) if rounding_mode else input / other


def _trunc(u: Node) -> Node:
    return where(u < 0, -Node("floor", -u), Node("floor", u))


def _sinc(u: Node) -> Node:
    return where(u.equals(0), 1, Node("sin", math.pi * u) / (math.pi * u))


def _asin(u: Node) -> Node:
    root = Node("sqrt", (1 - u) * (1 + u))
    return Node("with_slopes", Node("atan", u / root), u, 1 / root)


def _logaddexp(a: Node, b: Node) -> Node:
    value = Node("maximum", a, b) + Node("log1pexp", where(a.equals(b), 0, -abs(a - b)))
    return Node("with_slopes", value, a, Node("sigmoid", a - b), b, Node("sigmoid", b - a))


def _with_slopes(value: Node, *pairs: Node) -> Node:
    if not pairs or len(pairs) % 2:
        raise FormulaError("with_slopes takes a value, then each argument followed by its slope.")
    return Node("with_slopes", value, *pairs)


def _filled(number: float) -> Callable[..., Node]:
    return lambda input, **placement: Node("constant", value=number)


_OPERATORS = CONDITIONS | {"where"}

FUNCTIONS: dict[str, Callable[..., Node]] = {
    **{name: _primitive(name) for name in PRIMITIVES if name not in _OPERATORS},
    "add": lambda input, other, alpha=ONE: input + alpha * other,
    "sub": lambda input, other, alpha=ONE: input - alpha * other,
    "rsub": lambda input, other: other - input,
    "div": _divide,
    "pow": lambda input, exponent: input**exponent,
    "square": lambda input: input**2,
    "reciprocal": lambda input: 1 / input,
    "rsqrt": lambda input: input**-0.5,
    "addcmul": lambda input, tensor1, tensor2, value=ONE: input + value * tensor1 * tensor2,
    "lerp": lambda input, end, weight: input + weight * (end - input),
    "exp2": lambda input: 2**input,
    "log2": lambda input: Node("log", input) / math.log(2),
    "log10": lambda input: Node("log", input) / math.log(10),
    "logit": lambda input: Node("log", input / (1 - input)),
    "logaddexp": _logaddexp,
    "tan": lambda input: Node("sin", input) / Node("cos", input),
    "asin": _asin,
    "atanh": lambda input: 0.5 * (Node("log1p", input) - Node("log1p", -input)),
    "sinc": _sinc,
    "ndtr": lambda input: 0.5 * Node("erfc", -math.sqrt(0.5) * input),
    "sign": sign,
    "heaviside": lambda input, values: where(input.equals(0), values, where(input > 0, 1, 0)),
    "ceil": lambda input: -Node("floor", -input),
    "trunc": _trunc,
    "frac": lambda input: input - _trunc(input),
    "clamp": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min=min),
    "clamp_max": lambda input, max: _clamp(input, max=max),
    "max": _extreme("maximum"),
    "min": _extreme("minimum"),
    "where": lambda condition, input, other: where(as_condition(condition), input, other),
    "masked_fill": lambda input, mask, value: where(as_condition(mask), value, input),
    "with_slopes": _with_slopes,
    "lt": lambda input, other: input < other,
    "le": lambda input, other: input <= other,
    "gt": lambda input, other: input > other,
    "ge": lambda input, other: input >= other,
    "eq": lambda input, other: input.equals(other),
    "ne": lambda input, other: ~input.equals(other),
    "isnan": is_nan,
    "isinf": lambda input: abs(input).equals(math.inf),
    "isfinite": lambda input: abs(input) < math.inf,
    "logical_and": lambda input, other: as_condition(input) & as_condition(other),
    "logical_or": lambda input, other: as_condition(input) | as_condition(other),
    "logical_not": lambda input: ~as_condition(input),
    "clone": lambda input, **placement: input,
    "zeros_like": _filled(0.0),
    "ones_like": _filled(1.0),
    "full_like": lambda input, fill_value, **placement: fill_value,
}

_SYNONYMS = {
    "absolute": "abs",
    "arcsin": "asin",
    "arcsinh": "asinh",
    "arctan": "atan",
    "arctanh": "atanh",
    "bitwise_and": "logical_and",
    "bitwise_not": "logical_not",
    "bitwise_or": "logical_or",
    "clip": "clamp",
    "divide": "div",
    "expit": "sigmoid",
    "greater": "gt",
    "greater_equal": "ge",
    "less": "lt",
    "less_equal": "le",
    "multiply": "mul",
    "negative": "neg",
    "positive": "clone",
    "sgn": "sign",
    "subtract": "sub",
    "true_divide": "div",
}
FUNCTIONS |= {synonym: FUNCTIONS[name] for synonym, name in _SYNONYMS.items()}

# The catalogue enters its functions here, so F.silu in a formula means nonlin's own definition.
ACTIVATIONS: dict[str, Callable[..., Any]] = {}
