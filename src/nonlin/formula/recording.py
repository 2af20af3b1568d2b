"""The state of one trace, which turns each call and each operand into a node of the graph."""

import numbers
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nonlin.formula.errors import FormulaError
from nonlin.formula.formula import MAX_OPERATIONS
from nonlin.formula.graph import Node, constant, walk
from nonlin.formula.reductions import ALONG_ROWS, varies_along_rows
from nonlin.formula.traced import Traced
from nonlin.formula.vocabulary import ACTIVATIONS, FUNCTIONS, as_number, check_known

# Leaves room for constants and unused terms, and stops a runaway loop early.
_MAX_NODES = 8 * MAX_OPERATIONS

_NON_TENSOR_KEYWORDS = frozenset(
    {"dtype", "device", "memory_format", "requires_grad", "rounding_mode"}
)
# In torch, the sum of two masks is a mask.
_ON_MASKS = {"add": "logical_or", "mul": "logical_and"}


class Recording:
    """The state that the `Traced` values of one trace share.

    Of real tensors it accepts only constants with one element. `capture` uses a subclass that
    accepts any.
    """

    def __init__(self, example: Tensor | None = None, has_rows: bool = False) -> None:
        # Whether the function may reduce along the last dimension.
        self.has_rows = has_rows
        # The tensor whose shape and dtype the function may ask for, if there is one.
        self.example = example
        self._seen: set[Node] = set()

    def node(self, value: Any) -> Node:
        """The node for a traced value, a tensor or a number."""
        if isinstance(value, Traced):
            self._check_traced(value)
            return as_number(value.node)
        if isinstance(value, Tensor):
            return self.tensor(value)
        if isinstance(value, np.ndarray | np.generic) and value.size == 1:
            value = value.item()
        if isinstance(value, numbers.Real):
            return constant(float(value))
        raise FormulaError(f"A formula works on tensors and real numbers, but got {value!r:.60}.")

    def tensor(self, tensor: Tensor) -> Node:
        if tensor.numel() != 1 or tensor.requires_grad or isinstance(tensor, torch.nn.Parameter):
            raise FormulaError(
                f"It uses a tensor of shape {tuple(tensor.shape)} from outside. "
                "Make that an argument, as in `def f(x, alpha=1.0)`, and pass the tensor."
            )
        return self.node(tensor.item())

    def check_operation(self) -> None:
        if not torch.is_grad_enabled():
            raise FormulaError(
                "Part of it runs without gradients, in no_grad or an autograd.Function. Use "
                ".detach(), or pass the derivative: `nonlin.activation(f, derivative=...)`."
            )

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Traced:
        """Record a call of the torch function or built-in activation called `name`."""
        self.check_operation()
        if self.has_rows and name in ALONG_ROWS:
            return self._reduce(name, args, kwargs)
        check_known(name)
        if not args and "input" in kwargs and name != "where":
            args = (kwargs.pop("input"),)
        if not (kwargs.pop("inplace", False) or name.endswith("_")):
            return self._apply(name, args, kwargs)
        if not args or not isinstance(args[0], Traced):
            raise FormulaError(
                f"{name} writes into a number or a real tensor. Write `a = a + b` for `a += b`."
            )
        return args[0].become(self._apply(name.removesuffix("_"), args, kwargs))

    def check_known(self, name: str) -> None:
        if not (self.has_rows and name in ALONG_ROWS):
            check_known(name)

    def _reduce(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Traced:
        def to_node(value: Any) -> Any:
            return self.node(value) if isinstance(value, Traced | Tensor) else value

        term, *others = map(to_node, args or [kwargs.pop("input", None)])
        if not isinstance(term, Node) or not varies_along_rows(term):
            raise FormulaError(
                f"{name} must reduce the input's rows, not a parameter or another reduction."
            )
        try:
            node = ALONG_ROWS[name](0, term, *others, **{k: to_node(v) for k, v in kwargs.items()})
        except TypeError as error:
            raise FormulaError(f"This call of {name} is not supported. {error}") from None
        return Traced(node, self)

    def _apply(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Traced:
        if name in ACTIVATIONS and args:
            first = args[0] if isinstance(args[0], Traced) else Traced(self.node(args[0]), self)
            return ACTIVATIONS[name](first, *args[1:], **kwargs)
        if all(isinstance(arg, Traced) and arg.is_mask for arg in args) and not kwargs:
            name = _ON_MASKS.get(name, name)
        nodes = [None if arg is None else self.node(arg) for arg in args]
        named = {
            key: value if key in _NON_TENSOR_KEYWORDS else self.node(value)
            for key, value in kwargs.items()
            if value is not None
        }
        try:
            result = FUNCTIONS[name](*nodes, **named) if name in FUNCTIONS else None
        except (TypeError, AttributeError):
            result = None
        if result is None:
            given = ", ".join([*["..."] * len(args), *[f"{key}=..." for key in kwargs]])
            raise FormulaError(f"{name}({given:.80}) has the wrong arguments for {name}.")
        return Traced(result, self, is_alias=name == "detach")

    def _check_traced(self, value: Traced) -> None:
        if value.trace is not self:
            raise FormulaError("It uses a variable of another formula. Pass that as an argument.")
        self._seen.update(walk([value.node], stop=self._seen.__contains__))
        if len(self._seen) > _MAX_NODES:
            raise FormulaError(f"It has too many operations: the limit is {MAX_OPERATIONS}.")
