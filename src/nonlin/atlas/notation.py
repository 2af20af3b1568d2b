"""A formula and its derivative in conventional notation, as text that `nonlin.get` can read."""

import math

from nonlin.activations.activation import Activation
from nonlin.activations.registry import BuiltIn
from nonlin.formula.calculus import derivative
from nonlin.formula.formula import X
from nonlin.formula.graph import ONE, Node, constant, rebuild, where
from nonlin.formula.rewrites import split_factor, tidy
from nonlin.formula.writing import write

_DIGITS = 6


def formula_text(function: Activation) -> str:
    return _text(function.formula.body)


def derivative_text(function: Activation) -> str:
    bodies = [function.formula.body]
    # A built-in states its derivative only for accuracy. A user's may differ from the symbolic one.
    if isinstance(function, BuiltIn):
        bodies += rebuild(bodies, _without_guards)
    return min((_text(derivative(body, X)) for body in bodies), key=len)


def _text(root: Node) -> str:
    root = tidy(*rebuild([root], _without_guards))
    for rule in (_with_torch_names, _rearranged, _rearranged, _rounded):
        (root,) = rebuild([root], rule)
    return write([root])


def _without_guards(node: Node) -> Node:
    """Drop the nodes that exist only for gradients, 16-bit dtypes, infinities and NaN."""
    match node:
        case Node("with_slopes" | "float" | "detach", (value, *_)):
            return value
        case Node("where", (Node("eq", (Node("abs"), bound)), _, finite)):
            return finite if bound.number == math.inf else node
        case Node("where", (Node("le", (a, b)) as test, chosen, Node("where", (second, other, _)))):
            return where(test, chosen, other) if second is (b < a) else node
    return node


def _with_torch_names(node: Node) -> Node:
    """Write nonlin's own primitives with torch's functions."""
    match node:
        case Node("bell", (u,)):
            return Node("sigmoid", u) * Node("sigmoid", tidy(-u))
        case Node("mul", (four, Node("mul", (Node("sigmoid", (u,)), Node("sigmoid", (v,)))))):
            if four.number == 4 and v is tidy(-u):
                return 1 - Node("tanh", tidy(0.5 * u)) ** 2
        case Node("gauss", (u,)):
            factor, rest = split_factor(u)
            return Node("exp", tidy(-factor * factor * rest**2))
        case Node("log1pexp", (u,)):
            return Node("softplus", u)
        case Node("mish_gate", (u,)):
            return Node("tanh", Node("softplus", u))
        case Node("mish_slope", (u,)):
            return Node("sigmoid", u) / Node("cosh", Node("softplus", u)) ** 2
        case Node("mul", (half, Node("erfc", (u,)))) if half.number == 0.5:
            factor, rest = split_factor(u)
            if math.isclose(factor, -math.sqrt(0.5)):
                return Node("ndtr", rest)
        case Node("confine", (u, low, high)):
            return Node("clamp", u, low, high)
        case Node("clamp_max", (Node("clamp_min", (u, low)), high)):
            return Node("clamp", u, low, high)
    return node


def _rearranged(node: Node) -> Node:
    """Fewer brackets, and x / 6 for 0.166667 * x."""
    match node:
        case Node("mul", (factor, rest)) if 0.01 < (factor.number or 0) <= 0.5:
            if (1 / factor.value).is_integer():
                return rest / (1 / factor.value)
    match node:
        case Node("mul", (a, Node("mul" | "div" as op, (b, c)))):
            return Node(op, a if b is ONE else a * b, c)
        case Node("div", (Node("mul", (a, b)), c)) if b is c:
            return a
    return node


def _rounded(node: Node) -> Node:
    if node.number is None or node.value.is_integer() or len(repr(node.value)) <= 2 * _DIGITS:
        return node
    return constant(float(f"{node.value:.{_DIGITS}g}"))
