"""Rewrites that preserve a formula's value: algebraic simplification and stable forms."""

import contextlib
import math
import operator
from collections.abc import Callable

from nonlin.formula.graph import COMPARISONS, ONE, ZERO, Node, constant, rebuild

_FOLDABLE: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "abs": abs,
    "float": float,
    "detach": float,
    **{name: getattr(math, name) for name in ("pow", "sqrt", "exp", "expm1", "log", "tanh")},
}


def tidy(root: Node) -> Node:
    """Fold constants, and drop operations that do nothing."""
    return rebuild([root], _simplify)[0]


def stabilise(root: Node) -> Node:
    """Simplify, and replace expressions that cancel or overflow for large or small inputs."""
    while (better := rebuild([root], lambda node: _stable_form(_simplify(node)))[0]) is not root:
        root = better
    return root


def split_factor(node: Node) -> tuple[float, Node]:
    """The number c and the node v for which `node` is c · v."""
    match node:
        case Node("mul", (factor, rest)) if factor.number is not None:
            return factor.value, rest
        case Node("neg", (rest,)):
            return -1.0, rest
    return 1.0, node


def _scaled(factor: float, node: Node) -> Node:
    """factor · node, merged with the node's own factor unless that leaves float32's range."""
    if node.number is not None:
        return constant(factor * node.value)
    own, rest = split_factor(node)
    if 1e-30 < abs(factor * own) < 1e30:
        factor, node = factor * own, rest
    return node if factor == 1 else -node if factor == -1 else factor * node


def _simplify(node: Node) -> Node:
    numbers = [arg.number for arg in node.args]
    if node.op in _FOLDABLE and None not in numbers:
        with contextlib.suppress(ArithmeticError, ValueError):  # Such as log(0), left to run time.
            return constant(_FOLDABLE[node.op](*numbers))
    match node:
        case Node("neg", (u,)):
            return _scaled(-1, u)
        case Node("mul", (a, b)):
            return _product(a, b)
        case Node("div", (a, b)) if _has_exact_reciprocal(b.number or 0):
            return _scaled(1 / b.value, a)
        case Node("add" | "sub", (a, b)) if b is ZERO:
            return a
        case Node("add", (a, b)) if a is ZERO:
            return b
        case Node("add", (a, Node("neg", (b,)))) | Node("add", (Node("neg", (b,)), a)):
            return a - b
        case Node("sub", (a, Node("neg", (b,)))):
            return a + b
        case Node("pow", (base, power)) if power.number in (0, 1):
            return base if power is ONE else ONE
        case Node("pow", (base, power)) if power.number == 0.5:
            return Node("sqrt", base)
        case Node("where", (_, a, b)) if a is b:
            return a
        case Node("where", (Node(op, (left, right)), a, b)) if op in COMPARISONS:
            if left.number is not None and right.number is not None:
                return a if getattr(operator, op)(left.value, right.value) else b
    return node


def _has_exact_reciprocal(number: float) -> bool:
    return abs(math.frexp(number)[0]) == 0.5 and 1e-30 < abs(number) < 1e30


def _product(a: Node, b: Node) -> Node:
    if a.number is not None:
        return _scaled(a.value, b)
    if b.number is not None:
        return _scaled(b.value, a)
    (factor_a, rest_a), (factor_b, rest_b) = split_factor(a), split_factor(b)
    # If a factor below 1 were pulled out, the remaining product could overflow where a · b does
    # not. With a much larger factor it could underflow.
    if 1 <= abs(factor_a * factor_b) < 1e3:
        return _scaled(factor_a * factor_b, rest_a**2 if rest_a is rest_b else rest_a * rest_b)
    return a * b


def _added_to_one(node: Node) -> Node | None:
    """The u of 1 + u, u + 1 or 1 - (-u)."""
    match node:
        case Node("add", (a, b)) if ONE in (a, b):
            return b if a is ONE else a
        case Node("sub", (a, b)) if a is ONE:
            return _scaled(-1, b)
    return None


def _exponent_in(node: Node) -> Node | None:
    """The u of 1 + exp(u)."""
    match _added_to_one(node):
        case Node("exp", (u,)):
            return u
    return None


def _common_factor(node: Node) -> tuple[float, Node] | None:
    """The c and v of c + c·v, however its signs are written."""
    if node.op not in ("add", "sub"):
        return None
    a, b = node.args
    b = _scaled(-1, b) if node.op == "sub" else b
    for first, second in ((a, b), (b, a)):
        factor, rest = split_factor(second)
        if first.number and math.isfinite(factor) and abs(factor) == abs(first.value):
            return first.value, rest if factor == first.value else -rest
    return None


def _one_plus(node: Node) -> Node | None:
    """1 + node in a form that does not cancel, if there is one."""
    match node:
        case Node("erf", (u,)):
            return Node("erfc", -u)
        case Node("tanh", (u,)):
            return 2 * Node("sigmoid", 2 * u)
        case Node("neg", (Node("erf", (u,)),)):
            return Node("erfc", u)
        case Node("neg", (Node("tanh", (u,)),)):
            return 2 * Node("sigmoid", -2 * u)
        case Node("neg", (Node("sigmoid", (u,)),)):
            return Node("sigmoid", -u)
        case Node("neg", (Node("exp", (u,)),)):
            return -Node("expm1", u)
    return None


def _stable_form(node: Node) -> Node:
    if (parts := _common_factor(node)) and (stable := _one_plus(parts[1])) is not None:
        return _scaled(parts[0], stable)
    match node:
        case Node("div", (a, b)) if (exponent := _exponent_in(b)) is not None:
            if a is Node("exp", exponent):
                return Node("sigmoid", exponent)
            return a * Node("sigmoid", -exponent)
        case Node("log", (Node("sigmoid", (u,)),)):
            return -Node("log1pexp", -u)
        case Node("log", (u,)) if (rest := _added_to_one(u)) is not None:
            return Node("log1p", rest)
        case Node("log1p", (Node("exp", (u,)),)):
            return Node("log1pexp", u)
        case Node("tanh", (Node("log1pexp", (u,)),)):
            return Node("mish_gate", u)
        # torch's softplus turns into u above a threshold, where tanh is already 1.
        case Node("tanh", (Node("where", (Node("lt", (limit, tested)), u, smooth)),)):
            if tested is u and smooth is Node("log1pexp", u) and (limit.number or 0) >= 20:
                return Node("mish_gate", u)
    return node
