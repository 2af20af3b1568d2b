"""Limits at infinity: a polynomial times an exponential decay is 0, where ∞ · 0 would be NaN."""

from collections.abc import Iterable

from nonlin.formula.graph import ZERO, Node, rebuild, variables, walk, where

_DECAYING = frozenset(
    {"exp", "sigmoid", "bell", "gauss", "erfc", "log1pexp", "mish_gate", "mish_slope"}
)
_POLYNOMIAL = frozenset(
    {"constant", "input", "parameter", "add", "sub", "mul", "neg", "abs", "float"}
)


def with_limits(roots: Iterable[Node]) -> tuple[Node, ...]:
    """Make each product of a polynomial and a decaying factor 0 where that factor is 0."""
    return rebuild(roots, _guard_product)


def _guard_product(node: Node) -> Node:
    if node.op != "mul":
        return node
    for polynomial, other in (node.args, node.args[::-1]):
        decayed, unguarded = _decayed_factor(other)
        if decayed is None or not _is_polynomial(polynomial):
            continue
        # A NaN in the polynomial must reach the decayed factor too, or the guard would hide it.
        keeps_nan = variables(polynomial) <= variables(decayed)
        if keeps_nan and (polynomial.number is None or unguarded is not other):
            return where(decayed.equals(0), 0, polynomial * unguarded)
    return node


def _decayed_factor(node: Node) -> tuple[Node | None, Node]:
    """A decaying factor of `node` or None, and `node` without any guard already added to it."""
    match node:
        case Node("where", (Node("eq", (decayed, zero)), chosen, product)):
            if zero is ZERO and chosen is ZERO and _decays(decayed):
                return decayed, product
        case Node("mul", (factor, rest)) if factor.number is not None and _decays(rest):
            return rest, node
    return (node if _decays(node) else None), node


def _decays(node: Node) -> bool:
    return node.op in _DECAYING and _is_polynomial(node.args[0])


def _is_polynomial(root: Node) -> bool:
    return all(map(_keeps_polynomial, walk([root], lambda node: not _keeps_polynomial(node))))


def _keeps_polynomial(node: Node) -> bool:
    match node:
        case Node("pow", (base, power)):  # A root of a negative number is NaN, and stays so.
            return (power.number or 0) > 0 and (power.value.is_integer() or base.op == "abs")
        case Node("div", (_, divisor)):
            return divisor.number is not None or divisor.op == "parameter"
    return node.op in _POLYNOMIAL
