"""The search space of Ramachandran, Zoph and Le (2017), as formula text.

A unit is binary(unary(u), unary(x)), where u is x for the first unit and then the unit before.
Each @ becomes a learned parameter of its own.
"""

import ast
import itertools
import re
from collections.abc import Callable, Iterator, Sequence

UNARY = {
    "identity": "{0}",
    "negative": "-{0}",
    "abs": "abs({0})",
    "square": "{0}**2",
    "cube": "{0}**3",
    "sqrt": "sqrt({0})",
    "scale": "@ * {0}",
    "shift": "{0} + @",
    "log": "log(abs({0}) + 0.001)",
    **{name: f"{name}({{0}})" for name in ("exp", "sin", "cos", "sinh", "cosh", "tanh", "asinh")},
    **{name: f"{name}({{0}})" for name in ("atan", "sinc", "relu")},
    "min": "min({0}, 0)",
    **{name: f"{name}({{0}})" for name in ("sigmoid", "softplus", "erf")},
    "gauss": "exp(-{0}**2)",
    "constant": "@",
}
BINARY = {
    "add": "{0} + {1}",
    "multiply": "{0} * {1}",
    "subtract": "{0} - {1}",
    "divide": "{0} / ({1} + 0.001)",
    "max": "max({0}, {1})",
    "min": "min({0}, {1})",
    "gate": "sigmoid({0}) * {1}",
    "radial": "exp(-@ * ({0} - {1})**2)",
    "laplace": "exp(-@ * abs({0} - {1}))",
    "mix": "lerp({1}, {0}, @half)",
}
_SYMMETRIC = {"add", "multiply", "max", "min", "radial", "laplace", "mix"}

# Given the name of a choice and its options, picks one.
type Chooser = Callable[[str, Sequence[str]], str]


def chosen(choose: Chooser, units: int) -> str:
    body = "x"
    for unit in range(units):
        left, right = (choose(f"{side} {unit}", list(UNARY)) for side in ("left", "right"))
        body = _unit(choose(f"binary {unit}", list(BINARY)), left, right, body)
    return _finished(body)


def single_units() -> Iterator[str]:
    """Every formula of one unit, simplest first, so that screening keeps the simplest duplicate."""
    # max(f(x), f(x)) is just f(x).
    bodies = [each.format("x") for each in UNARY.values()]
    pairs = list(itertools.product(UNARY, repeat=2))
    bodies += [
        _unit(binary, left, right, "x")
        for binary in BINARY
        for left, right in pairs
        if left <= right or binary not in _SYMMETRIC
    ]
    return map(_finished, sorted(bodies, key=_complexity))


def _unit(binary: str, left: str, right: str, first: str) -> str:
    operands = UNARY[left].format(f"({first})"), UNARY[right].format("x")
    return BINARY[binary].format(*(f"({operand})" for operand in operands))


def _complexity(body: str) -> int:
    return len(re.findall(r"[\w.]+|\*\*|[-+*/@]", body))


def _finished(body: str) -> str:
    """The formula's text, with its parameters declared and redundant brackets removed."""
    declared: list[str] = []

    def declare(match: re.Match[str]) -> str:
        name = f"beta{len(declared) + 1 if declared else ''}"
        declared.append(f"{name} = {0.5 if match[1] else 1}")
        return name

    text = ast.unparse(ast.parse(re.sub("@(half)?", declare, body)))
    return "; ".join([*declared, text])
