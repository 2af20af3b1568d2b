"""When a kernel may treat subnormal numbers as zero.

Arithmetic on them is up to 50 times slower on x86. Flushed, they move a result by about 1e-38,
unless the formula magnifies them or decides something by them.
"""

from collections.abc import Iterable

from nonlin.formula.graph import COMPARISONS, Node, rebuild, walk
from nonlin.formula.primitives import SELECTIONS
from nonlin.formula.ranges import ranges, smallest_size
from nonlin.kernels.expansions.elements import bits, integer

_SAFELY_NORMAL = 1e-30
_HARMLESS_FACTOR = 1e3


def does_arithmetic(roots: Iterable[Node]) -> bool:
    """Comparing and selecting are as fast on subnormal numbers as on any."""
    return any(node.args and node.op not in SELECTIONS for node in walk(roots))


def may_flush(roots: Iterable[Node]) -> bool:
    bounds = ranges(roots)

    def is_large(node: Node, size: float) -> bool:
        return smallest_size(bounds[node]) >= size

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
    """Compare with zero by the bits, which still tell a subnormal number from it."""
    return rebuild(roots, _compare_bits)


def _compare_bits(node: Node) -> Node:
    if node.op not in ("lt", "le"):
        return node
    left, right = node.args
    if 0 not in (left.number, right.number):
        return node
    return _strictly(left, right) if node.op == "lt" else node & ~_strictly(right, left)


def _strictly(left: Node, right: Node) -> Node:
    """left < right, where one is zero.

    The addition moves the patterns of the wanted sign, without zero and NaN, to the lowest
    signed integers.
    """
    u, offset = (right, 0x7FFF_FFFF) if left.number == 0 else (left, -1)
    return integer("ilt", integer("iadd", bits(u), offset), 0xFF80_0000)
