"""What every route does to a formula once no more derivatives are needed."""

from nonlin.formula.formula import Formula, is_small_integer
from nonlin.formula.graph import COMPARISONS, ONE, Node, rebuild, variables
from nonlin.formula.limits import with_limits


def prepare(formula: Formula, sixteen_bit: bool) -> tuple[Node, ...]:
    """The outputs without stated slopes, with their limits, and with torch's thresholds."""
    outputs = formula.outputs
    if sixteen_bit:
        outputs = rebuild(outputs, _narrow_thresholds)
    return with_limits(rebuild(rebuild(outputs, _value_only), _gate_slope))


def _value_only(node: Node) -> Node:
    match node:
        case Node("with_slopes" | "float", (value, *_)):
            return value
        case Node("clamp_max", (Node("clamp_min", (u, low)), high)) if not variables(low, high):
            return Node("confine", u, low, high)
    return node


def _gate_slope(node: Node) -> Node:
    """σ(u) + k · bell(u), the slope of x σ(u), cancels where it crosses zero unless it is one."""
    match node:
        case Node("add", (Node("sigmoid", (u,)), product)):
            rest = _divided(product, Node("bell", u))
            if rest is not None and variables(rest) <= variables(u):
                return Node("gate_slope", u, rest)
    return node


def _divided(product: Node, factor: Node, depth: int = 3) -> Node | None:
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
