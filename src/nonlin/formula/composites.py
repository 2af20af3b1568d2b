"""torch functions that are composed from primitives.

Some state their derivative, because the symbolic one would cancel or be 0/0 at an end of the
domain.
"""

import math

from nonlin.formula.errors import FormulaError
from nonlin.formula.graph import Node, where


def clamp(input: Node, min: Node | None = None, max: Node | None = None) -> Node:
    if min is None and max is None:
        raise FormulaError("clamp needs min, max or both.")
    raised = input if min is None else Node("clamp_min", input, min)
    return raised if max is None else Node("clamp_max", raised, max)


def trunc(u: Node) -> Node:
    return where(u < 0, -Node("floor", -u), Node("floor", u))


def sinc(u: Node) -> Node:
    return where(u.equals(0), 1, Node("sin", math.pi * u) / (math.pi * u))


def asin(u: Node) -> Node:
    root = Node("sqrt", (1 - u) * (1 + u))
    return Node("with_slopes", Node("atan", u / root), u, 1 / root)


def acos(u: Node) -> Node:
    value = 2 * Node("atan", Node("sqrt", (1 - u) / (1 + u)))
    return Node("with_slopes", value, u, -1 / Node("sqrt", (1 - u) * (1 + u)))


def acosh(u: Node) -> Node:
    value = 2 * Node("asinh", Node("sqrt", (u - 1) / 2))
    return Node("with_slopes", value, u, 1 / Node("sqrt", (u - 1) * (u + 1)))


def atanh(u: Node) -> Node:
    value = 0.5 * (Node("log1p", u) - Node("log1p", -u))
    return Node("with_slopes", value, u, 1 / ((1 - u) * (1 + u)))


def logit(input: Node, eps: Node | None = None) -> Node:
    u = input if eps is None else clamp(input, eps, 1 - eps)
    return Node("with_slopes", Node("log", u / (1 - u)), u, 1 / (u * (1 - u)))


def lerp(input: Node, end: Node, weight: Node) -> Node:
    """Interpolate from the nearer end, so that a weight of 1 gives `end` exactly."""
    span = end - input
    return where(weight < 0.5, input + weight * span, end - (1 - weight) * span)


def logaddexp(a: Node, b: Node) -> Node:
    value = Node("maximum", a, b) + Node("log1pexp", where(a.equals(b), 0, -abs(a - b)))
    return Node("with_slopes", value, a, Node("sigmoid", a - b), b, Node("sigmoid", b - a))
