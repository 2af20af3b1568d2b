"""A graph together with the order of its variables: the unit that is compiled and run."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from functools import cached_property
from typing import Any, ClassVar, Literal
from weakref import WeakValueDictionary

from nonlin.formula.calculus import derivative
from nonlin.formula.errors import FormulaError
from nonlin.formula.graph import REDUCTIONS, Node, is_nan, variables, walk, where
from nonlin.formula.primitives import times
from nonlin.formula.rewrites import stabilise
from nonlin.formula.writing import write

MAX_OPERATIONS = 500

X = Node("input", value="x")
UP = Node("input", value="up")


def check_and_stabilise(body: Node) -> Node:
    """Check the size of a user's graph, and rewrite it into a numerically stable form."""
    if (size := _count_operations([body])) > MAX_OPERATIONS:
        raise FormulaError(f"It has {size} operations, and the limit is {MAX_OPERATIONS}.")
    return stabilise(body)


def _count_operations(roots: Iterable[Node]) -> int:
    return sum(1 for node in walk(roots) if node.args)


class Formula:
    """`outputs` as functions of `variables`. Equal formulas are the same object.

    Outputs have the broadcast shape of the variables. In a gradient, output i is instead summed
    to the shape and dtype of the variable with index `targets[i]`.
    """

    _interned: ClassVar[WeakValueDictionary[object, Formula]] = WeakValueDictionary()
    _serials = itertools.count()

    variables: tuple[Node, ...]
    outputs: tuple[Node, ...]
    targets: tuple[int, ...]
    # The argument of `by_key`. torch.compile can trace through a string, but not a graph.
    key: str
    # Derived formulas, kernels and launch plans are cached here, so they are freed with it.
    cache: dict[object, Any]
    plans: dict[object, Any]

    def __new__(
        cls, variables: Iterable[Node], outputs: Iterable[Node], targets: Iterable[int] = ()
    ) -> Formula:
        parts = tuple(variables), tuple(outputs), tuple(targets)
        formula = cls._interned.get(parts)
        if formula is None:
            formula = super().__new__(cls)
            formula.variables, formula.outputs, formula.targets = parts
            formula.key = f"formula {next(cls._serials)}"
            formula.cache, formula.plans = {}, {}
            cls._interned[parts] = cls._interned[formula.key] = formula
        return formula

    @classmethod
    def by_key(cls, key: str) -> Formula:
        return cls._interned[key]

    def __reduce__(self) -> tuple[Any, ...]:
        nodes = walk([*self.variables, *self.outputs])
        index = {node: position for position, node in enumerate(nodes)}
        steps = [(node.op, [index[arg] for arg in node.args], node.value) for node in nodes]
        ends = [index[node] for node in self.outputs]
        return from_steps, (steps, len(self.variables), ends, self.targets)

    def __repr__(self) -> str:
        return f"Formula({self.text!r})"

    @property
    def body(self) -> Node:
        (only,) = self.outputs
        return only

    @cached_property
    def text(self) -> str:
        return write(self.outputs)

    @property
    def parameters(self) -> tuple[str, ...]:
        return tuple(node.value for node in self.variables if node.op == "parameter")

    @property
    def size(self) -> int:
        return _count_operations(self.outputs)

    @cached_property
    def reads(self) -> tuple[bool, ...]:
        """For each variable, whether any output depends on it."""
        used = variables(*self.outputs)
        return tuple(variable in used for variable in self.variables)

    @cached_property
    def reduces(self) -> bool:
        """Whether it sums or takes a maximum along the last dimension."""
        return any(node.op in REDUCTIONS for node in walk(self.outputs))

    @cached_property
    def noise(self) -> Node | None:
        """The node that draws a uniform random number for each element, if there is one."""
        return next((node for node in walk(self.outputs) if node.op == "noise"), None)

    def gated(self) -> Formula:
        """This formula times one more input."""
        if "gated" not in self.cache:
            self.cache["gated"] = Formula([*self.variables, UP], [self.body * UP])
        return self.cache["gated"]

    def derivative(self) -> Formula:
        """The derivative with respect to the first variable. It is NaN where that variable is."""
        x = self.variables[0]
        return Formula(self.variables, [where(is_nan(x), x, derivative(self.body, x))])

    def gradient(self, needs_input_grad: tuple[bool, ...]) -> Formula:
        """The gradients of the variables that need one. `grad_output` is one more variable."""
        if needs_input_grad not in self.cache:
            grad_output = Node("input", value=f"gradient {len(self.variables)}")
            indices = list(itertools.compress(itertools.count(), needs_input_grad))
            outputs = [
                times(grad_output, derivative(self.body, self.variables[i])) for i in indices
            ]
            self.cache[needs_input_grad] = Formula([*self.variables, grad_output], outputs, indices)
        return self.cache[needs_input_grad]

    @cached_property
    def backward_reads(self) -> Literal["input", "output", "nothing"]:
        """Which tensor backward needs to compute the gradient of the first variable.

        ReLU and clamps can compute their derivative from the output, which the next layer usually
        saves anyway.
        """
        x, *others = self.variables
        match self.outputs:
            case [Node("relu" | "confine", (u, *bounds))] if not others:
                if u in (x, Node("float", x)) and all(map(is_small_integer, bounds)):
                    return "output"
        return "input" if self.gradient((True, *[False] * len(others))).reads[0] else "nothing"


def is_small_integer(node: Node) -> bool:
    """Whether the node is a constant that every floating dtype holds exactly."""
    return node.number is not None and node.value.is_integer() and abs(node.value) <= 256


def from_steps(
    steps: list[tuple[str, list[int], Any]], arity: int, ends: list[int], targets: tuple[int, ...]
) -> Formula:
    """Rebuild a pickled formula. Saved models refer to this function by name."""
    nodes: list[Node] = []
    for op, args, value in steps:
        nodes.append(Node(op, *[nodes[index] for index in args], value=value))
    return Formula(nodes[:arity], [nodes[index] for index in ends], targets)
