"""Finding a formula's inactive range: where its value and its derivative are exactly zero.

The proof uses float32 interval arithmetic, on the intervals between the formula's constants. A node
that cannot be bounded may have any value, including NaN. So the search may miss a range, but never
reports a false one.
"""

import itertools
import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

from nonlin.formula.calculus import derivative
from nonlin.formula.formula import Formula
from nonlin.formula.graph import Node, walk
from nonlin.formula.ranges import Range

# Larger inputs never count as inactive. Up to this size, low powers of x cannot overflow.
_MAX_INPUT = 2.0**24
_MAX_EDGES = 17
_FLOAT32_MAX = 3.4e38

# Operations whose extremes lie where each argument is at an end of its interval, or at zero.
_EXACT: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "neg": operator.neg,
    "abs": abs,
    "relu": lambda u: max(u, 0),
    "confine": lambda u, low, high: min(max(u, low), high),
    "sign": lambda u: (u > 0) - (u < 0),
    "lt": operator.lt,
    "le": operator.le,
    "not": operator.not_,
    **dict.fromkeys(("maximum", "clamp_min", "or"), max),
    **dict.fromkeys(("minimum", "clamp_max", "and"), min),
}
# The same, but kernels may round these differently, or fuse them with a sum.
_ROUNDED: dict[str, Callable[..., float]] = {
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": math.pow,
    "sigmoid": lambda u: 1 / (1 + math.exp(min(-u, 700))),
    "bell": lambda u: 0.25 / math.cosh(min(abs(u), 700) / 2) ** 2,
    **{op: getattr(math, op) for op in ("tanh", "erf", "exp", "expm1", "log1p", "sqrt", "atan")},
}


def inactive_range(formula: Formula, values: Sequence[Any] = ()) -> Range | None:
    """The widest inactive range, ends included, given the `values` of the variables after x."""
    if values and not all(type(value) is float for value in values):
        return None
    known = formula.cache.get("inactive range")
    if known is None or known[0] != tuple(values):
        known = formula.cache["inactive range"] = tuple(values), _search(formula, values)
    return known[1]


def _search(formula: Formula, values: Sequence[float]) -> Range | None:
    x, *others = formula.variables
    roots = formula.body, derivative(formula.body, x)
    nodes = walk(roots)
    numbers = {node: node.number for node in nodes if node.number is not None}
    numbers |= zip(others, values, strict=True)
    given = {node: _bounded([number]) for node, number in numbers.items()}
    sizes = {abs(each[0]) for each in given.values() if each and abs(each[0]) < _MAX_INPUT}
    edges = sorted({0.0, *sizes, *[-size for size in sizes]}, key=abs)[:_MAX_EDGES]

    def is_inactive(piece: Range) -> bool:
        found = {**given, x: piece}
        for node in nodes:
            if node.args:
                found[node] = _interval(node, [found.get(arg) for arg in node.args])
        return all(found.get(root) == (0, 0) for root in roots)

    groups = itertools.groupby(_pieces(edges), is_inactive)
    runs = [list(run) for inactive, run in groups if inactive]
    spans = [(run[0][0], run[-1][1]) for run in runs if run[0][0] < run[-1][1]]
    return max(spans, key=lambda span: span[1] - span[0], default=None)


def _pieces(edges: list[float]) -> list[Range]:
    """In order, each edge as a point, and the float32 numbers strictly between it and the next."""
    pieces = []
    for low, high in itertools.pairwise([-_MAX_INPUT, *sorted(edges), _MAX_INPUT]):
        pieces += [(low, low), (_next_up(low), -_next_up(-high))]
    return [(low, high) for low, high in pieces if low <= high]


def _next_up(number: float) -> float:
    (pattern,) = struct.unpack("i", struct.pack("f", number + 0.0))
    return struct.unpack("f", struct.pack("i", pattern + (1 if number >= 0 else -1)))[0]


def _interval(node: Node, arg_ranges: list[Any]) -> Range | None:
    """Finite bounds on a node from its arguments' bounds, or None. A condition is 0 or 1."""
    match node.op, arg_ranges:
        case "where", [(low, high), chosen, otherwise] if low == high:
            return chosen if low else otherwise
        case "float" | "detach" | "with_slopes", [value, *_]:
            return value
        case _ if None in arg_ranges:
            return None
        case "where", [_, chosen, otherwise]:
            return _bounded([*chosen, *otherwise])
        case "eq", [a, b]:
            is_same = node.args[0] is node.args[1] or len({*a, *b}) == 1
            return is_same, a[0] <= b[1] and b[0] <= a[1]
        case "pow", [_, (low, high)] if low != high:
            return None
    points = [(low, high, 0) if low < 0 < high else (low, high) for low, high in arg_ranges]
    if node.op in _EXACT:
        return _bounded(list(itertools.starmap(_EXACT[node.op], itertools.product(*points))))
    try:
        ends = list(itertools.starmap(_ROUNDED[node.op], itertools.product(*points)))
    except (KeyError, ArithmeticError, ValueError):
        return None
    return _bounded([end * (1 + error) for end in ends for error in (-1e-5, 1e-5)])


def _bounded(numbers: list[float]) -> Range | None:
    if not all(abs(number) < _FLOAT32_MAX for number in numbers):
        return None
    return struct.unpack("2f", struct.pack("2f", min(numbers), max(numbers)))
