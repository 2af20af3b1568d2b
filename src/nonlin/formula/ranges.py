"""Bounds on the value of each node that hold for any values of the variables."""

import math
from collections.abc import Callable, Iterable

from nonlin.formula.graph import Node, walk

type Range = tuple[float, float]

_ANY: Range = (-math.inf, math.inf)

_FIXED: dict[str, Range] = {
    **dict.fromkeys(("sin", "cos", "tanh", "erf", "sign"), (-1, 1)),
    **dict.fromkeys(("sigmoid", "bell", "gauss", "mish_gate", "mish_slope"), (0, 1)),
    "erfc": (0, 2),
    "cosh": (1, math.inf),
}

_MONOTONIC: dict[str, Callable[..., float]] = {
    "add": lambda a, b: a + b,
    "sqrt": lambda u: math.sqrt(max(u, 0)),
    "exp": lambda u: math.exp(u) if u < 700 else math.inf,
    "log1pexp": lambda u: math.log1p(math.exp(u)) if u < 700 else u,
    "relu": lambda u: max(u, 0),
    "confine": lambda u, low, high: min(max(u, low), high),
    **dict.fromkeys(("maximum", "clamp_min"), max),
    **dict.fromkeys(("minimum", "clamp_max"), min),
    **dict.fromkeys(("float", "narrow", "detach", "with_slopes"), lambda u, *_: u),
}


def ranges(roots: Iterable[Node]) -> dict[Node, Range]:
    """For each node, an interval that contains all its values other than NaN."""
    found: dict[Node, Range] = {}
    for node in walk(roots):
        low, high = _range(node, [found[arg] for arg in node.args])
        found[node] = _ANY if math.isnan(low) or math.isnan(high) else (low, high)
    return found


def min_magnitude(interval: Range) -> float:
    """The least magnitude in an interval."""
    low, high = interval
    return max(low, -high, 0)


def _range(node: Node, arg_ranges: list[Range]) -> Range:
    if node.op in _MONOTONIC:
        lows, highs = zip(*arg_ranges, strict=True)
        return _MONOTONIC[node.op](*lows), _MONOTONIC[node.op](*highs)
    match node.op, arg_ranges:
        case "constant", _:
            return node.value, node.value
        case "neg", [(low, high)]:
            return -high, -low
        case "sub", [a, b]:
            return a[0] - b[1], a[1] - b[0]
        case "abs", [u]:
            return min_magnitude(u), max(-u[0], u[1])
        case "pow", [u, (2, 2)]:
            return min_magnitude(u) * min_magnitude(u), math.inf
        case "mul", [a, b]:
            corners = [p * q if p and q else 0 for p in a for q in b]
            return min(corners), max(corners)
        case "where", [_, a, b]:
            return min(a[0], b[0]), max(a[1], b[1])
    return _FIXED.get(node.op, _ANY)
