"""The operations that formulas are made of, each with its torch form and its derivative.

A new primitive is one entry here and one expansion in `nonlin.kernels.expansions`.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nonlin.formula.graph import CONDITIONS, ONE, ZERO, Node, where


@dataclass(frozen=True)
class Primitive:
    """An operation's torch function and its forward-mode derivative (JVP).

    `tangent(y, *arguments, *their tangents)` returns the tangent of the result y.
    """

    in_torch: Callable[..., Any]
    tangent: Callable[..., Node]
    arity: int = 1


def times(a: Node, b: Node) -> Node:
    """a · b for derivatives: a constant 0 gives exactly 0, even if the other factor is infinite."""
    for factor, other in ((a, b), (b, a)):
        if factor is ZERO or factor is ONE:
            return other if factor is ONE else ZERO
    for factor, other in ((a, b), (b, a)):
        if factor.op == "where" and not {ZERO, ONE}.isdisjoint(factor.args):
            condition, *branches = factor.args
            return where(condition, *[times(branch, other) for branch in branches])
    return a * b


def plus(a: Node, b: Node) -> Node:
    return a if b is ZERO else b if a is ZERO else a + b


def _minus(a: Node, b: Node) -> Node:
    return a if b is ZERO else -b if a is ZERO else a - b


def _choice(condition: Node, a: Node, b: Node) -> Node:
    return a if a is b else where(condition, a, b)


def _unary(
    in_torch: Callable[[Tensor], Tensor], derivative: Callable[[Node, Node], Node]
) -> Primitive:
    """A function of one argument u, whose derivative is `derivative(u, y)`."""
    return Primitive(in_torch, lambda y, u, du: times(derivative(u, y), du))


def _zero_derivative(in_torch: Callable[..., Tensor], arity: int = 1) -> Primitive:
    return Primitive(in_torch, lambda *_: ZERO, arity)


def _power_tangent(y: Node, base: Node, power: Node, dbase: Node, dpower: Node) -> Node:
    by_base = where(power.equals(0), 0, power * base ** (power - 1))
    by_power = where(base.equals(0) & (power >= 0), 0, y * Node("log", base))
    return plus(times(by_base, dbase), times(by_power, dpower))


def _maximum_tangent(a: Node, b: Node, da: Node, db: Node) -> Node:
    """As in torch, a tie gives each side half."""
    return where(a > b, da, where(a < b, db, 0.5 * plus(da, db)))


def _clamp_tangent(bound: Node, above: Node, below: Node, du: Node, dbound: Node) -> Node:
    """The gradient flows to the input where `above` > `below`. Ties changed in torch 2.14."""
    if _CLAMP_PASSES_TIES:
        return where(above >= below, du, dbound)
    if bound.number is not None:
        return where(above > below, du, 0)
    return _maximum_tangent(above, below, du, dbound)


def _stated_tangent(y: Node, *args_and_tangents: Node) -> Node:
    arguments, tangents = (
        args_and_tangents[: len(args_and_tangents) // 2],
        args_and_tangents[len(args_and_tangents) // 2 :],
    )
    total = ZERO
    for tangent, derivative in zip(tangents[1::2], arguments[2::2], strict=True):
        total = plus(total, times(derivative, tangent))
    return total


def _log1pexp(u: Tensor) -> Tensor:
    return F.softplus(u, threshold=40)  # From 40 up it rounds to u, in float64 too.


def _bell(u: Tensor) -> Tensor:
    return torch.sigmoid(u) * torch.sigmoid(-u)


def _sigmoid(u: Node) -> Node:
    return Node("sigmoid", u)


_CLAMP_PASSES_TIES = tuple(map(int, torch.__version__.split(".")[:2])) < (2, 14)

# Operations that only compare values and select among them.
SELECTIONS = CONDITIONS | {
    *("where", "relu", "confine", "clamp_min", "clamp_max", "maximum", "minimum"),
    *("abs", "neg", "float", "narrow", "detach"),
}

_ERF_SCALE = 2 / math.sqrt(math.pi)

PRIMITIVES: dict[str, Primitive] = {
    "add": Primitive(operator.add, lambda y, a, b, da, db: plus(da, db), 2),
    "sub": Primitive(operator.sub, lambda y, a, b, da, db: _minus(da, db), 2),
    "mul": Primitive(operator.mul, lambda y, a, b, da, db: plus(times(da, b), times(a, db)), 2),
    "div": Primitive(operator.truediv, lambda y, a, b, da, db: _minus(da, times(y, db)) / b, 2),
    "pow": Primitive(operator.pow, _power_tangent, 2),
    "neg": Primitive(operator.neg, lambda y, u, du: -du),
    "abs": _unary(torch.abs, lambda u, y: Node("sign", u)),
    "sqrt": _unary(torch.sqrt, lambda u, y: 0.5 / y),
    "exp": _unary(torch.exp, lambda u, y: y),
    "expm1": _unary(torch.expm1, lambda u, y: Node("exp", u)),
    "log": Primitive(torch.log, lambda y, u, du: du / u),
    "log1p": Primitive(torch.log1p, lambda y, u, du: du / (1 + u)),
    "sin": _unary(torch.sin, lambda u, y: Node("cos", u)),
    "cos": _unary(torch.cos, lambda u, y: -Node("sin", u)),
    "atan": Primitive(torch.atan, lambda y, u, du: du / (1 + u**2)),
    "sinh": _unary(torch.sinh, lambda u, y: Node("cosh", u)),
    "cosh": _unary(torch.cosh, lambda u, y: Node("sinh", u)),
    "asinh": Primitive(torch.asinh, lambda y, u, du: du / Node("sqrt", 1 + u**2)),
    "erf": _unary(torch.erf, lambda u, y: _ERF_SCALE * Node("gauss", u)),
    "erfc": _unary(torch.erfc, lambda u, y: -_ERF_SCALE * Node("gauss", u)),
    "gauss": _unary(lambda u: torch.exp(-u * u), lambda u, y: -2 * (u * y)),
    "log1pexp": _unary(_log1pexp, lambda u, y: _sigmoid(u)),
    # bell(u) is σ(u)σ(-u). Derivatives written with 1 - y would cancel in the tails.
    "sigmoid": _unary(torch.sigmoid, lambda u, y: Node("bell", u)),
    "tanh": _unary(torch.tanh, lambda u, y: 4 * Node("bell", 2 * u)),
    "bell": _unary(_bell, lambda u, y: -y * Node("tanh", 0.5 * u)),
    # tanh(softplus(u)) and its derivative need one exponential between them, not three.
    "mish_gate": _unary(lambda u: torch.tanh(_log1pexp(u)), lambda u, y: Node("mish_slope", u)),
    "mish_slope": _unary(
        lambda u: 4 * _bell(2 * _log1pexp(u)) * torch.sigmoid(u),
        lambda u, y: y * (_sigmoid(-u) - 2 * Node("mish_gate", u) * _sigmoid(u)),
    ),
    # As in torch, these differ in their derivative at a tie, so none can replace another.
    "relu": Primitive(torch.relu, lambda y, u, du: where(u <= 0, 0, du)),
    "clamp_min": Primitive(
        torch.clamp_min, lambda y, u, low, du, dlow: _clamp_tangent(low, u, low, du, dlow), 2
    ),
    "clamp_max": Primitive(
        torch.clamp_max, lambda y, u, high, du, dhigh: _clamp_tangent(high, high, u, du, dhigh), 2
    ),
    "maximum": Primitive(torch.maximum, lambda y, a, b, da, db: _maximum_tangent(a, b, da, db), 2),
    "minimum": Primitive(torch.minimum, lambda y, a, b, da, db: _maximum_tangent(b, a, da, db), 2),
    "confine": Primitive(
        torch.clamp,
        lambda y, u, low, high, du, dlow, dhigh: where(u <= low, dlow, where(u >= high, dhigh, du)),
        3,
    ),
    "where": Primitive(torch.where, lambda y, c, a, b, dc, da, db: _choice(c, da, db), 3),
    "sign": _zero_derivative(torch.sgn),
    "floor": _zero_derivative(torch.floor),
    "round": _zero_derivative(torch.round),
    "detach": _zero_derivative(torch.detach),
    # x.float(): a 16-bit x is then compared with a threshold that is not rounded to 16 bits.
    "float": Primitive(lambda u: u, lambda y, u, du: du),
    # Rounds to the 16-bit dtype in the node's `value`, or to the result's dtype if that is None.
    "narrow": Primitive(lambda u: u, lambda y, u, du: du),
    # with_slopes(value, a, d/da, b, d/db, ...) is `value` with the given partial derivatives.
    "with_slopes": Primitive(lambda value, *_: value, _stated_tangent, 3),
    "lt": _zero_derivative(operator.lt, 2),
    "le": _zero_derivative(operator.le, 2),
    "eq": _zero_derivative(operator.eq, 2),
    "and": _zero_derivative(operator.and_, 2),
    "or": _zero_derivative(operator.or_, 2),
    "not": _zero_derivative(operator.invert),
}
