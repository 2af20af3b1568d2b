"""Deciding whether a kernel may flush subnormal numbers to zero.

Arithmetic on subnormals is up to 50 times slower on x86. Flushing changes a result by about 1e-38,
unless the formula magnifies them or branches on them.
"""

from collections.abc import Iterable

from nonlin.formula.graph import COMPARISONS, Node, rebuild, walk
from nonlin.formula.primitives import SELECTIONS
from nonlin.formula.ranges import min_magnitude, ranges
from nonlin.kernels.expansions.elements import bits, integer

_SAFELY_NORMAL = 1e-30
_HARMLESS_FACTOR = 1e3


def does_arithmetic(roots: Iterable[Node]) -> bool:
    """False if the graph only compares and selects, which subnormals do not slow down."""
    return any(node.args and node.op not in SELECTIONS for node in walk(roots))


def may_flush(roots: Iterable[Node]) -> bool:
    bounds = ranges(roots)

    def is_large(node: Node, size: float) -> bool:
        return min_magnitude(bounds[node]) >= size

    def magnifies(node: Node) -> bool:
        match node:
            case Node("log" | "sqrt", (u,)):
                return not is_large(u, _SAFELY_NORMAL)
            case Node("div", (_, divisor)):
                return divisor.op != "parameter" and not is_large(divisor, _SAFELY_NORMAL)
            case Node("pow", (base, power)):
                return bounds[power][0] < 1 and not is_large(base, _SAFELY_NORMAL)
            case Node("mul", (factor, _)):
                return is_large(factor, _HARMLESS_FACTOR)
            case Node(op, (a, b)) if op in COMPARISONS and a is not b and "input" in (a.op, b.op):
                threshold = b if a.op == "input" else a
                is_sign_test = op != "eq" and threshold.number == 0
                return not is_sign_test and not is_large(threshold, _SAFELY_NORMAL)
        return node.op == "floor"

    return not any(map(magnifies, bounds))


def with_exact_signs(roots: Iterable[Node]) -> tuple[Node, ...]:
    """Compare with zero by bit pattern, so that a subnormal keeps its sign when flushing is on."""
    return rebuild(roots, _compare_bits)


def _compare_bits(node: Node) -> Node:
    if node.op not in ("lt", "le"):
        return node
    left, right = node.args
    if 0 not in (left.number, right.number):
        return node
    return _less_by_bits(left, right) if node.op == "lt" else node & ~_less_by_bits(right, left)


def _less_by_bits(left: Node, right: Node) -> Node:
    """left < right, where one of them is zero.

    The addition maps the bit patterns of the required sign, except zero and NaN, to the lowest
    signed integers.
    """
    u, offset = (right, 0x7FFF_FFFF) if left.number == 0 else (left, -1)
    return integer("ilt", integer("iadd", bits(u), offset), 0xFF80_0000)
