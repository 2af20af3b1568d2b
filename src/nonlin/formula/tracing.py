"""Turning a Python function into a formula by running it on `Traced` proxies."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nonlin.formula.errors import FormulaError
from nonlin.formula.formula import Formula, X, check_and_stabilise
from nonlin.formula.graph import Node
from nonlin.formula.recording import Recording
from nonlin.formula.traced import Traced


def trace(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Node:
    """The graph of `function(x, **arguments)`. Arguments that are nodes are traced too."""
    recording = Recording(has_rows=True)
    given = {
        name: Traced(value, recording) if isinstance(value, Node) else value
        for name, value in arguments.items()
    }
    with torch.inference_mode(False), torch.enable_grad():
        return _result(function(Traced(X, recording), **given), recording)


def _result(returned: Any, recording: Recording) -> Node:
    if not isinstance(returned, Traced):
        raise FormulaError(
            f"It returned {type(returned).__name__}, not one tensor computed from its input."
        )
    return check_and_stabilise(recording.node(returned))


class Capture(NamedTuple):
    """A traced function. The formula's parameters stand for the real `tensors` that it used."""

    formula: Formula
    tensors: tuple[Tensor, ...]
    inplace: bool


class _Capturing(Recording):
    def __init__(self, example: Tensor | None) -> None:
        super().__init__(example)
        self.tensors: dict[Node, Tensor] = {}

    def tensor(self, tensor: Tensor) -> Node:
        for parameter, known in self.tensors.items():
            if known is tensor:
                return parameter
        parameter = Node("parameter", value=f"p{len(self.tensors)}")
        self.tensors[parameter] = tensor
        return parameter

    def check_operation(self) -> None:
        """Allow no_grad, which the caller may have set. The caller must verify the gradient."""


def capture(function: Callable[[Any], Any], like: Tensor | None = None) -> Capture:
    """Trace any function of one tensor. The function sees the shape and dtype of `like`."""
    recording = _Capturing(like)
    x = Traced(X, recording)
    returned = function(x)
    body = _result(returned, recording)
    if x.node is not X and returned is not x:
        raise FormulaError("It changes its input and returns something else.")
    formula = Formula([X, *recording.tensors], [body])
    return Capture(formula, tuple(recording.tensors.values()), inplace=x.node is not X)
