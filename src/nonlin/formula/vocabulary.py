"""The functions that a formula may call, under torch's names, in terms of the primitives."""

import math
from collections.abc import Callable
from typing import Any

from nonlin.formula import composites
from nonlin.formula.errors import FormulaError, suggestion
from nonlin.formula.graph import CONDITIONS, ONE, ZERO, Node, constant, is_nan, where
from nonlin.formula.primitives import PRIMITIVES


def as_number(node: Node) -> Node:
    """A condition used in arithmetic counts as 1 or 0."""
    return where(node, 1, 0) if node.op in CONDITIONS else node


def as_condition(node: Node) -> Node:
    match node:
        case Node("where", (condition, a, b)) if a is ONE and b is ZERO:
            return condition
    return node if node.op in CONDITIONS else ~node.equals(0)


def _primitive(name: str) -> Callable[..., Node]:
    by_arity: dict[int, Callable[..., Node]] = {
        1: lambda input: Node(name, input),
        2: lambda input, other: Node(name, input, other),
        3: lambda input, low, high: Node(name, input, low, high),
    }
    return by_arity[PRIMITIVES[name].arity]


def _weighted(alpha: Node, node: Node) -> Node:
    return node if alpha is ONE else alpha * node


def _extreme(name: str) -> Callable[..., Node]:
    def extreme(input: Node, other: Node | None = None, **reduction: Any) -> Node:
        if other is None or reduction:
            raise FormulaError(
                f"{name[:3]} over a tensor is not pointwise. Use torch.{name}(a, b)."
            )
        return Node(name, input, other)

    return extreme


def _divide(input: Node, other: Node, rounding_mode: str | None = None) -> Node:
    if rounding_mode not in (None, "trunc"):
        raise FormulaError(f"rounding_mode is 'trunc' or None here. {_WRITE_FLOOR}")
    return composites.trunc(input / other) if rounding_mode else input / other


def _xor(input: Node, other: Node) -> Node:
    a, b = as_condition(input), as_condition(other)
    return (a | b) & ~(a & b)


def _bitwise_xor(input: Node, other: Node) -> Node:
    if any(as_number(as_condition(each)) is not each for each in (input, other)):
        raise FormulaError("^ works on two masks. A power is written **.")
    return _xor(input, other)


def _with_slopes(value: Node, *pairs: Node) -> Node:
    if not pairs or len(pairs) % 2:
        raise FormulaError("with_slopes takes a value, then pairs of an argument and a derivative.")
    return Node("with_slopes", value, *pairs)


def _filled(number: float) -> Callable[..., Node]:
    return lambda input, **options: constant(number)


_OPERATORS = CONDITIONS | {"where", "narrow"}

FUNCTIONS: dict[str, Callable[..., Node]] = {
    **{name: _primitive(name) for name in PRIMITIVES if name not in _OPERATORS},
    "add": lambda input, other, alpha=ONE: input + _weighted(alpha, other),
    "sub": lambda input, other, alpha=ONE: input - _weighted(alpha, other),
    "rsub": lambda input, other: other - input,
    "div": _divide,
    "pow": lambda input, exponent: input**exponent,
    "square": lambda input: input**2,
    "reciprocal": lambda input: 1 / input,
    "rsqrt": lambda input: input**-0.5,
    "addcmul": lambda input, tensor1, tensor2, value=ONE: input + value * tensor1 * tensor2,
    "addcdiv": lambda input, tensor1, tensor2, value=ONE: input + value * tensor1 / tensor2,
    "lerp": composites.lerp,
    "exp2": lambda input: 2**input,
    "log2": lambda input: Node("log", input) / math.log(2),
    "log10": lambda input: Node("log", input) / math.log(10),
    "logit": composites.logit,
    "logaddexp": composites.logaddexp,
    "tan": lambda input: Node("sin", input) / Node("cos", input),
    "asin": composites.asin,
    "acos": composites.acos,
    "acosh": composites.acosh,
    "atanh": composites.atanh,
    "sinc": composites.sinc,
    "ndtr": lambda input: 0.5 * Node("erfc", -math.sqrt(0.5) * input),
    # The reciprocal tells -0.0 from 0.0.
    "copysign": lambda input, other: where((other < 0) | (1 / other < 0), -abs(input), abs(input)),
    "heaviside": lambda input, values: where(input.equals(0), values, where(input > 0, 1, 0)),
    "ceil": lambda input: -Node("floor", -input),
    "trunc": composites.trunc,
    "frac": lambda input: input - composites.trunc(input),
    "clamp": composites.clamp,
    "clamp_min": lambda input, min: composites.clamp(input, min=min),
    "clamp_max": lambda input, max: composites.clamp(input, max=max),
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
    "logical_xor": _xor,
    "bitwise_xor": _bitwise_xor,
    "bool": as_condition,
    "logical_not": lambda input: ~as_condition(input),
    "clone": lambda input, **options: input,
    "zeros_like": _filled(0.0),
    "ones_like": _filled(1.0),
    "full_like": lambda input, fill_value, **options: fill_value,
}

_SYNONYMS = {
    "absolute": "abs",
    "arccos": "acos",
    "arccosh": "acosh",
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
    "fix": "trunc",
    "greater": "gt",
    "greater_equal": "ge",
    "less": "lt",
    "less_equal": "le",
    "multiply": "mul",
    "negative": "neg",
    "not_equal": "ne",
    "positive": "clone",
    "power": "pow",
    "sgn": "sign",
    "subtract": "sub",
    "true_divide": "div",
}
FUNCTIONS |= {synonym: FUNCTIONS[name] for synonym, name in _SYNONYMS.items()}

# Built-in activations register here, so that F.silu in a formula uses nonlin's definition.
ACTIVATIONS: dict[str, Callable[..., Any]] = {}

_WRITE_FLOOR = "Write torch.floor(a / b) for a // b, and a - b * torch.floor(a / b) for a % b."
_ADVICE = {
    # torch computes these exactly. A rounded quotient would differ at the jumps.
    **dict.fromkeys(("remainder", "fmod", "floor_divide"), _WRITE_FLOOR),
    **dict.fromkeys(
        ("view", "reshape", "unsqueeze", "expand"), "Shape a parameter before you pass it in."
    ),
}


def check_known(name: str) -> None:
    """Raise unless `name` is a known function or the in-place form of one."""
    plain = name.removesuffix("_")
    if plain in FUNCTIONS or plain in ACTIVATIONS:
        return
    advice = _ADVICE.get(plain) or (
        f"{suggestion(name, [*FUNCTIONS, *ACTIVATIONS])} Write it with those listed in "
        "docs/formulas.md, or apply it outside the formula."
    )
    raise FormulaError(
        f"{name:.60} is not a pointwise operation that nonlin knows. {advice.strip()}"
    )
