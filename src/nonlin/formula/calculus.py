"""Symbolic derivatives."""

from nonlin.formula.graph import ONE, ZERO, Node, walk
from nonlin.formula.primitives import PRIMITIVES
from nonlin.formula.rewrites import tidy


def derivative(root: Node, variable: Node) -> Node:
    """The derivative of `root` along `variable`.

    It is carried forwards from the variable, so a `where` picks between finished slopes. Carried
    backwards, the untaken branch would multiply its slope by 0, and an overflow there gives NaN.
    """
    tangents = {variable: ONE}
    for node in walk([root]):
        below = [tangents.get(arg, ZERO) for arg in node.args]
        if any(tangent is not ZERO for tangent in below):
            tangents[node] = PRIMITIVES[node.op].tangent(node, *node.args, *below)
    return tidy(tangents.get(root, ZERO))
