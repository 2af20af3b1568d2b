"""Immutable, interned expression nodes, and functions to traverse and rebuild them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar
from weakref import WeakValueDictionary

type Operand = Node | float

COMPARISONS = frozenset({"lt", "le", "eq"})
CONDITIONS = COMPARISONS | {"and", "or", "not"}
REDUCTIONS = frozenset({"row_sum", "row_max"})


def _operator(op: str, swapped: bool = False) -> Callable[[Node, Operand], Node]:
    return lambda self, other: Node(op, other, self) if swapped else Node(op, self, other)


class Node:
    """One operation on other nodes. Equal expressions are the same object.

    A leaf has a `value` instead of arguments: the number of a "constant", or the name of an "input"
    or a "parameter".
    """

    __slots__ = ("__weakref__", "args", "op", "value")
    __match_args__ = ("op", "args")
    _interned: ClassVar[WeakValueDictionary[object, Node]] = WeakValueDictionary()

    op: str
    args: tuple[Node, ...]
    value: Any

    def __new__(cls, op: str, *operands: Operand, value: Any = None) -> Node:
        args = tuple([each if isinstance(each, Node) else constant(each) for each in operands])
        key = (op, args, repr(value))  # repr tells 0.0 from -0.0, and makes NaN equal to NaN.
        node = cls._interned.get(key)
        if node is None:
            node = super().__new__(cls)
            node.op, node.args, node.value = op, args, value
            node = cls._interned.setdefault(key, node)
        return node

    def __repr__(self) -> str:
        return f"<{self.op} of {len(self.args)}>" if self.args else f"<{self.op} {self.value}>"

    def __bool__(self) -> bool:
        raise TypeError("A node has no truth value; compare nodes with `is`.")

    @property
    def number(self) -> float | None:
        """The value of a constant, and None for any other node."""
        return self.value if self.op == "constant" else None

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", swapped=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swapped=True)
    __le__, __ge__ = _operator("le"), _operator("le", swapped=True)
    __and__, __or__ = _operator("and"), _operator("or")
    equals = _operator("eq")

    def __neg__(self) -> Node:
        return Node("neg", self)

    def __abs__(self) -> Node:
        return Node("abs", self)

    def __invert__(self) -> Node:
        return Node("not", self)


def constant(number: float) -> Node:
    return Node("constant", value=float(number))


def where(condition: Node, chosen: Operand, otherwise: Operand) -> Node:
    return Node("where", condition, chosen, otherwise)


def is_nan(node: Node) -> Node:
    return ~node.equals(node)


ZERO = constant(0)
ONE = constant(1)


def walk(roots: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """The nodes in topological order, without descending below a node that satisfies `stop`."""
    finished: dict[Node, None] = {}
    pending = [(root, False) for root in roots][::-1]
    while pending:
        node, args_done = pending.pop()
        if args_done or (stop and stop(node)):
            finished[node] = None
        elif node not in finished:
            pending.append((node, True))
            pending.extend([(arg, False) for arg in reversed(node.args)])
    return list(finished)


def rebuild(roots: Iterable[Node], rule: Callable[[Node], Node]) -> tuple[Node, ...]:
    """Apply `rule` from the leaves upwards. It sees each node with its arguments rebuilt."""
    roots = tuple(roots)
    rebuilt: dict[Node, Node] = {}
    for node in walk(roots):
        args = tuple([rebuilt[arg] for arg in node.args])
        rebuilt[node] = rule(node if args == node.args else Node(node.op, *args, value=node.value))
    return tuple([rebuilt[root] for root in roots])


def substitute(root: Node, replacements: Mapping[Node, Node]) -> Node:
    """`root` with some of its variables replaced."""
    return rebuild([root], lambda node: replacements.get(node, node))[0]


def variables(*roots: Node) -> set[Node]:
    return {node for node in walk(roots) if node.op in ("input", "parameter")}
