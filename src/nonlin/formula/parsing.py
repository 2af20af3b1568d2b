"""Parsing a formula from text. The text is never executed.

    beta = 1.5; gate = sigmoid(beta * x); x * gate

Assigning a number declares a parameter with that default, and assigning None declares one without
a default. Any other assignment names a term. The last statement is the value.
"""

import ast
import functools
import itertools
import math
import sys
from typing import Any, NamedTuple

import torch

from nonlin.formula.errors import FormulaError, suggestion
from nonlin.formula.formula import X, check_and_stabilise
from nonlin.formula.graph import Node
from nonlin.formula.recording import Recording
from nonlin.formula.reductions import COUNT
from nonlin.formula.traced import Traced

MAX_CHARACTERS = 20_000
MAX_NESTING = 150

_CONSTANTS = {"pi": math.pi, "e": math.e, "inf": math.inf, "nan": math.nan}
_NAMESPACES = frozenset({"torch", "torch.special", "torch.nn.functional", "F", "nonlin", "math"})
_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.Pow: "pow",
    ast.Mod: "remainder",
    ast.FloorDiv: "floor_divide",
    ast.USub: "neg",
    ast.UAdd: "positive",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    **dict.fromkeys((ast.BitAnd, ast.And), "logical_and"),
    **dict.fromkeys((ast.BitOr, ast.Or), "logical_or"),
    **dict.fromkeys((ast.Invert, ast.Not), "logical_not"),
}


class Parsed(NamedTuple):
    body: Node
    defaults: dict[str, float | None]


def parse(text: str) -> Parsed:
    """The graph of `text`, and the parameters that it declares."""
    if len(text) > MAX_CHARACTERS:
        raise FormulaError(f"It has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}.")
    try:
        statements = ast.parse(text.strip()).body
    except (SyntaxError, ValueError) as error:
        raise FormulaError(f"It is not a Python expression: {error.args[0]}.") from None
    except (RecursionError, MemoryError):
        raise _too_deep() from None
    if not statements or not isinstance(statements[-1], ast.Expr):
        raise FormulaError("It must end with an expression in x, such as `x * sigmoid(x)`.")
    reader = _Reader()
    with torch.inference_mode(False), torch.enable_grad():
        for statement in statements[:-1]:
            reader.assign(statement)
        body = reader.trace.node(reader.read(statements[-1].value))
    return Parsed(check_and_stabilise(body), reader.defaults)


def _too_deep() -> FormulaError:
    return FormulaError(f"It nests deeper than {MAX_NESTING}. Name some terms: `t = ...; t * x`.")


class _Reader:
    def __init__(self) -> None:
        self.trace = Recording(has_rows=True)
        self.names: dict[str, Traced] = {"x": Traced(X, self.trace)}
        self.defaults: dict[str, float | None] = {}

    def assign(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign([ast.Name(name)], expression):
                value = self.read(expression)
                if isinstance(value, Traced):
                    self.names[name] = value
                elif name in self.names:
                    raise FormulaError(f"{name:.40} is taken. Give the parameter another name.")
                elif value is None or isinstance(value, float):
                    self.defaults[name] = value
                    self.names[name] = Traced(Node("parameter", value=name), self.trace)
                else:
                    raise FormulaError(f"Give {name:.40} a number, None or an expression.")
            case _:
                raise FormulaError(
                    f"Statement at column {statement.col_offset + 1}: only assignments, such as "
                    "`beta = 1.5;`, may come before the last expression."
                )

    def read(self, tree: ast.expr, depth: int = 0) -> Any:
        if depth > MAX_NESTING:
            raise _too_deep()
        read = functools.partial(self.read, depth=depth + 1)
        match tree:
            case ast.Constant(bool() | str() | None as setting):
                return setting
            case ast.Constant(int() | float() as number):
                return float(number) if number <= sys.float_info.max else math.inf
            case ast.Name(name):
                return self._look_up(name)
            case ast.Attribute(ast.Name("math" | "torch"), name) if name in _CONSTANTS:
                return _CONSTANTS[name]
            case ast.UnaryOp(ast.USub(), operand):
                value = read(operand)
                return -value if isinstance(value, float) else self.trace.call("neg", value)
            case ast.UnaryOp(op, operand):
                return self._operate(op, read(operand))
            case ast.BinOp(left, op, right):
                return self._operate(op, read(left), read(right))
            case ast.BoolOp(op, operands):
                return functools.reduce(functools.partial(self._operate, op), map(read, operands))
            case ast.Compare(first, ops, rest):
                pairs = itertools.pairwise(map(read, [first, *rest]))
                tests = [self._operate(op, *pair) for op, pair in zip(ops, pairs, strict=True)]
                return functools.reduce(Traced.__and__, tests)
            case ast.IfExp(condition, chosen, otherwise):
                return self.trace.call("where", read(condition), read(chosen), read(otherwise))
            case ast.Call(function, args, keywords) if all(each.arg for each in keywords):
                name, receivers = _callee(function)
                named = {str(each.arg): read(each.value) for each in keywords}
                return self._call(name, [read(arg) for arg in (*receivers, *args)], named)
        raise FormulaError(
            f"The {type(tree).__name__.lower()} at column {tree.col_offset + 1} is not allowed. "
            "A formula is made of x, numbers, arithmetic, comparisons and function calls."
        )

    def _call(self, name: str, args: list[Any], named: dict[str, Any]) -> Traced:
        try:
            return self.trace.call(name, *args, **named)
        except (TypeError, ValueError) as error:  # An activation rejected its arguments.
            raise FormulaError(str(error)) from None

    def _look_up(self, name: str) -> Any:
        if name in self.names:
            return self.names[name]
        if name in _CONSTANTS:
            return _CONSTANTS[name]
        if name == COUNT.value:
            return Traced(COUNT, self.trace)
        raise FormulaError(
            f"{name!r:.40} is not defined.{suggestion(name, [*self.names, *_CONSTANTS])} The input "
            f"is x, and a parameter is declared first: `{name:.40} = 1.0; ...`."
        )

    def _operate(self, op: ast.AST, *operands: Any) -> Traced:
        if type(op) not in _OPERATORS:
            hint = " A power is written **." if isinstance(op, ast.BitXor) else ""
            raise FormulaError(f"The operator {type(op).__name__} is not supported.{hint}")
        return self.trace.call(_OPERATORS[type(op)], *operands)


def _callee(function: ast.expr) -> tuple[str, list[ast.expr]]:
    """The name of a called function, and the object before the dot if it is called as a method."""
    match function:
        case ast.Name(name):
            return name, []
        case ast.Attribute(owner, name):
            return name, [] if _dotted(owner) in _NAMESPACES else [owner]
    raise FormulaError(f"Only a named function can be called, at column {function.col_offset + 1}.")


def _dotted(tree: ast.expr) -> str:
    parts = []
    while isinstance(tree, ast.Attribute):
        parts.append(tree.attr)
        tree = tree.value
    return ".".join([tree.id, *reversed(parts)]) if isinstance(tree, ast.Name) else ""
