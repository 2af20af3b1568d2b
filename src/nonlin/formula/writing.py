"""Writing a graph as text that `parsing` can read back."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from nonlin.formula.graph import Node, variables, walk

# Python's precedence, from loosest to tightest.
_COMPARISON, _OR, _AND, _SUM, _PRODUCT, _SIGN, _POWER, _ATOM = range(8)

_INFIX = {
    "lt": ("<", _COMPARISON),
    "le": ("<=", _COMPARISON),
    "eq": ("==", _COMPARISON),
    "or": ("|", _OR),
    "and": ("&", _AND),
    "add": ("+", _SUM),
    "sub": ("-", _SUM),
    "mul": ("*", _PRODUCT),
    "div": ("/", _PRODUCT),
    "pow": ("**", _POWER),
}
_PREFIX = {"neg": "-", "not": "~"}

# A term gets a name if it is longer than this and used twice, or if it nests deeper than this.
_SHORT_TERM = 16
_MAX_DEPTH = 50


class _Term(NamedTuple):
    text: str
    precedence: int = _ATOM
    depth: int = 0

    def parenthesised(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"


def write(roots: Sequence[Node]) -> str:
    """Python expressions for the roots, after an assignment for each long term that they share."""
    nodes = walk(roots)
    uses = Counter(arg for node in nodes for arg in node.args)
    taken = {variable.value for variable in variables(*roots)}
    names = (name for count in itertools.count(1) if (name := f"t{count}") not in taken)
    terms: dict[Node, _Term] = {}
    statements = []
    for node in nodes:
        args = [terms[arg] for arg in node.args]
        text, precedence = _format(node, args)
        depth = 1 + max((term.depth for term in args), default=0)
        if node.args and ((uses[node] > 1 and len(text) > _SHORT_TERM) or depth > _MAX_DEPTH):
            terms[node] = _Term(next(names))
            statements.append(f"{terms[node].text} = {text}")
        else:
            terms[node] = _Term(text, precedence, depth)
    return "; ".join([*statements, ", ".join(terms[root].text for root in roots)])


def write_number(number: float) -> str:
    return "-0.0" if repr(number) == "-0.0" else repr(number).removesuffix(".0")


def _format(node: Node, args: list[_Term]) -> tuple[str, int]:
    if node.op == "constant":
        text = write_number(node.value)
        return text, _SIGN if text.startswith("-") else _ATOM
    if not args:
        return str(node.value or node.op), _ATOM
    if node.op in _PREFIX:
        return _PREFIX[node.op] + args[0].parenthesised(_POWER), _SIGN
    if node.op not in _INFIX:
        return f"{node.op}({', '.join(term.text for term in args)})", _ATOM
    symbol, precedence = _INFIX[node.op]
    left, right = args
    if precedence == _POWER:
        return f"{left.parenthesised(_ATOM)}**{right.parenthesised(_SIGN)}", precedence
    if "<" in symbol and node.args[0].number is not None and node.args[1].number is None:
        symbol, left, right = symbol.replace("<", ">"), right, left
    leftmost = precedence + (precedence == _COMPARISON)
    return (
        f"{left.parenthesised(leftmost)} {symbol} {right.parenthesised(precedence + 1)}",
        precedence,
    )
