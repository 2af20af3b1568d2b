"""Symbolic derivatives."""

from nonlin.formula.graph import ONE, ZERO, Node, walk
from nonlin.formula.primitives import PRIMITIVES
from nonlin.formula.rewrites import tidy

# A product is carried into each branch of a chain of `where`s that have a constant branch. Were
# chains not cut at this length, a derivative could grow with the square of its formula.
_LONGEST_CHAIN = 8


def derivative(root: Node, variable: Node) -> Node:
    """The derivative of `root` along `variable`.

    It is carried forwards from the variable, so a `where` picks between finished slopes. Carried
    backwards, the untaken branch would multiply its slope by 0, and an overflow there gives NaN.
    """
    tangents = {variable: ONE}
    for node in walk([root]):
        below = [tangents.get(arg, ZERO) for arg in node.args]
        if any(tangent is not ZERO for tangent in below):
            tangents[node] = _cut(PRIMITIVES[node.op].tangent(node, *node.args, *below))
    return tidy(tangents.get(root, ZERO))


def _cut(tangent: Node) -> Node:
    link = tangent
    for _ in range(_LONGEST_CHAIN):
        if link.op != "where" or {ZERO, ONE}.isdisjoint(link.args):
            return tangent
        link = link.args[2 if link.args[1] in (ZERO, ONE) else 1]
    return Node("float", tangent)  # The same values, in a form that products do not enter.
