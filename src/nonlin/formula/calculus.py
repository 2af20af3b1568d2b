"""Symbolic derivatives."""

from nonlin.formula.graph import ONE, ZERO, Node, walk
from nonlin.formula.primitives import PRIMITIVES
from nonlin.formula.rewrites import tidy

# `times` distributes a product over a chain of `where`s that have a constant branch. Without this
# limit on the chain, a derivative could grow with the square of its formula's size.
_LONGEST_CHAIN = 8


def derivative(root: Node, variable: Node) -> Node:
    """The derivative of `root` with respect to `variable`.

    It uses forward mode, so a `where` selects between complete derivatives. In reverse mode the
    untaken branch would multiply its derivative by 0, and an overflow there would give NaN.
    """
    tangents = {variable: ONE}
    for node in walk([root]):
        arg_tangents = [tangents.get(arg, ZERO) for arg in node.args]
        if any(tangent is not ZERO for tangent in arg_tangents):
            tangents[node] = _limit_chain(
                PRIMITIVES[node.op].tangent(node, *node.args, *arg_tangents)
            )
    return tidy(tangents.get(root, ZERO))


def _limit_chain(tangent: Node) -> Node:
    link = tangent
    for _ in range(_LONGEST_CHAIN):
        if link.op != "where" or {ZERO, ONE}.isdisjoint(link.args):
            return tangent
        link = link.args[2 if link.args[1] in (ZERO, ONE) else 1]
    return Node("float", tangent)  # An identity, which `times` does not distribute over.
