"""The rewrites that follow differentiation, for both kernels and the fallback."""

from nonlin.formula.formula import Formula, is_small_integer
from nonlin.formula.graph import COMPARISONS, ONE, Node, rebuild, variables
from nonlin.formula.limits import with_limits
from nonlin.formula.rewrites import split_factor, tidy

_GATE_DERIVATIVES = {"sigmoid": "bell", "erfc": "gauss"}


def prepare(formula: Formula, sixteen_bit: bool) -> tuple[Node, ...]:
    """Drop stated derivatives, guard the limits at infinity, and round thresholds as torch does."""
    outputs = formula.outputs
    if sixteen_bit:
        outputs = rebuild(outputs, _narrow_thresholds)
    return with_limits(rebuild(rebuild(outputs, _value_only), _fuse_gate_derivative))


def _value_only(node: Node) -> Node:
    match node:
        case Node("with_slopes" | "float", (value, *_)):
            return value
        case Node("clamp_max", (Node("clamp_min", (u, low)), high)) if not variables(low, high):
            return Node("confine", u, low, high)
    return node


def _fuse_gate_derivative(node: Node) -> Node:
    """Make one operation of gate(u) + k · gate'(u), the derivative of x · gate(u).

    The sum cancels where it crosses zero. In one operation, its terms can share their errors.
    """
    if node.op != "add":
        return node
    factor, gate = split_factor(node.args[0])
    if gate.op in _GATE_DERIVATIVES and factor in (1, 0.5):
        (u,) = gate.args
        k = _divided(node.args[1], Node(_GATE_DERIVATIVES[gate.op], u))
        if k is not None and variables(k) <= variables(u):
            return tidy(factor * Node(f"{gate.op}_plus_slope", u, k / factor))
    return node


def _divided(product: Node, factor: Node, depth: int = 4) -> Node | None:
    if product is factor:
        return ONE
    if product.op == "mul" and depth:
        for side, other in (product.args, product.args[::-1]):
            if (rest := _divided(side, factor, depth - 1)) is not None:
                return other if rest is ONE else other * rest
    return None


def _narrow_thresholds(node: Node) -> Node:
    """torch rounds a number to a 16-bit tensor's dtype before it compares the two."""
    if node.op not in COMPARISONS or not any(map(_is_bare_input, node.args)):
        return node
    return Node(node.op, *[Node("narrow", a) if _is_threshold(a) else a for a in node.args])


def _is_bare_input(node: Node) -> bool:
    return (node.args[0] if node.op in ("abs", "neg") else node).op == "input"


def _is_threshold(node: Node) -> bool:
    return not is_small_integer(node) and all(each.op != "input" for each in variables(node))
