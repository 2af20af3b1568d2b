"""What every route does to a formula once no more derivatives are needed."""

from nonlin.formula.formula import Formula, is_small_integer
from nonlin.formula.graph import COMPARISONS, Node, rebuild, variables
from nonlin.formula.limits import with_limits


def prepare(formula: Formula, sixteen_bit: bool) -> tuple[Node, ...]:
    """The outputs without stated slopes, with their limits, and with torch's thresholds."""
    outputs = formula.outputs
    if sixteen_bit:
        outputs = rebuild(outputs, _narrow_thresholds)
    return with_limits(rebuild(outputs, _value_only))


def _value_only(node: Node) -> Node:
    return node.args[0] if node.op in ("with_slopes", "float") else node


def _narrow_thresholds(node: Node) -> Node:
    """torch rounds a number to a 16-bit tensor's dtype before it compares the two."""
    if node.op not in COMPARISONS or not any(map(_is_bare_input, node.args)):
        return node
    return Node(node.op, *[Node("narrow", a) if _is_threshold(a) else a for a in node.args])


def _is_bare_input(node: Node) -> bool:
    return (node.args[0] if node.op in ("abs", "neg") else node).op == "input"


def _is_threshold(node: Node) -> bool:
    return not is_small_integer(node) and all(each.op != "input" for each in variables(node))
