"""Recognising a feed-forward block by how values flow between its children.

Nothing here changes a module, and an accelerated block is recognised as its original is.
"""

import operator
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer
from torch.nn import functional

from nonlin.models.calls import ACTIVATIONS
from nonlin.models.fused_dropout import is_dropout
from nonlin.models.patch import original_class
from nonlin.models.specimen import make_specimen, takes_one_argument, without_consequences

# A projection with adapters is about ten modules.
_MOST_MODULES = 128
_MOST_PATHS = 16

_PRODUCTS = (operator.mul, torch.mul, "mul")
_SPLITS = (operator.getitem, torch.chunk, torch.split, "chunk", "split")
_CASTS = ("to", "type_as", "contiguous")


@dataclass(frozen=True)
class FeedForward:
    """`down(dropout(activation(up(x))))`, or `down(dropout(activation(gate(x)) * up(x)))`.

    Strings are names of children. Where one projection is split in two, `gate` equals `up`.
    `down` is None if the hidden values go anywhere but straight into one projection.
    """

    up: str
    activation: str | Callable[..., Tensor]
    gate: str | None
    dropout: str | Callable[..., Tensor] | None
    down: str | None


def holds_matrix(module: nn.Module) -> bool:
    """Whether the module, or any part of it, has weights by which it multiplies its input."""
    return any(
        nn.parameter.is_lazy(tensor) or sum(length != 1 for length in tensor.shape) > 1
        for part in module.modules()
        if not isinstance(part, nn.Embedding)
        for tensor in part.parameters(recurse=False)
    )


def find_feed_forward(module: nn.Module, activations: Collection[str]) -> FeedForward | None:
    """The module as a block, if it is the same one in both modes and down every branch.

    `activations` names those of its children that are pointwise functions.
    """
    if not takes_one_argument(module) or len(list(module.modules())) > _MOST_MODULES:
        return None
    projections = {name for name, child in module.named_children() if holds_matrix(child)}
    if not 1 <= len(projections) <= 3:
        return None
    try:
        specimen = make_specimen(module)
        found = {
            _Reader(specimen, activations, projections).read(graph)
            for training in (True, False)
            for graph in _trace_every_path(specimen.train(training))
        }
    except Exception:  # Someone else's code ran on a traced value: it may raise anything.
        return None
    return found.pop() if len(found) == 1 else None


class _Tracer(GraphAppendingTracer):
    """Gives the prepared answers to a forward's questions about values, and then says no."""

    def __init__(self, answers: list[bool]) -> None:
        super().__init__(Graph())
        self.answers, self.asked = list(answers), 0

    def to_bool(self, obj: Proxy) -> bool:
        self.asked += 1
        if self.asked > _MOST_PATHS:
            raise RecursionError("too many branches")
        self.answers += [False] * (self.asked - len(self.answers))
        return self.answers[self.asked - 1]

    def stand_in(self, name: str) -> Callable[..., Proxy]:
        return lambda *args, **kwargs: self.create_proxy("call_module", name, args, kwargs)


def _trace_every_path(specimen: nn.Module) -> Iterator[Graph]:
    pending: list[list[bool]] = [[]]
    for _ in range(_MOST_PATHS):
        prepared = pending.pop()
        tracer = _Tracer(prepared)
        for name, child in specimen.named_children():
            vars(child)["forward"] = tracer.stand_in(name)
        with without_consequences(specimen):
            result = specimen.forward(tracer.create_proxy("placeholder", "x", (), {}))
        tracer.create_node("output", "output", (tracer.create_arg(result),), {})
        yield tracer.graph
        pending += [[*tracer.answers[:i], True] for i in range(len(prepared), tracer.asked)]
        if not pending:
            return
    raise RecursionError("too many branches")


@dataclass
class _Reader:
    specimen: nn.Module
    activations: Collection[str]
    projections: Collection[str]

    def read(self, graph: Graph) -> FeedForward | None:
        found = [n for n in graph.nodes if _calls(n, self.activations) or n.target in ACTIVATIONS]
        if len(found) != 1 or (source := self._projection(found[0].args[0])) is None:
            return None
        (activation,) = found
        up, gate, hidden = source, None, activation
        if len(activation.users) == 1 and _is(product := next(iter(activation.users)), _PRODUCTS):
            others = [arg for arg in product.args if arg is not activation]
            if len(others) != 1 or (other := self._projection(others[0])) is None:
                return None
            up, gate, hidden = other, source, product
        return FeedForward(up, activation.target, gate, *self._rest(hidden))

    def _projection(self, node: Any) -> str | None:
        """The projection of whose output the node is a part, if nothing else uses that part."""
        if not isinstance(node, Node) or len(node.users) != 1:
            return None
        while _is(node, _SPLITS):
            node = node.args[0]
            if not all(_is(user, _SPLITS) for user in node.users):
                return None
        return node.target if _calls(node, self.projections) else None

    def _rest(self, node: Node) -> tuple[Any, Any]:
        """The dropout and the projection that follow the hidden values."""
        dropout = None
        # A look at the dtype is no use of the values.
        while len(users := [user for user in node.users if user.target is not getattr]) == 1:
            (node,) = users
            if _calls(node, self.projections):
                return dropout, node.target
            child = self.specimen._modules[str(node.target)] if node.op == "call_module" else None
            drops = child is not None and is_dropout(original_class(child))
            if dropout is None and (drops or node.target is functional.dropout):
                dropout = node.target
            elif not (type(child) is nn.Identity or _is(node, _CASTS)):
                break
        return dropout, None


def _calls(node: Node, children: Collection[str]) -> bool:
    return node.op == "call_module" and node.target in children


def _is(node: Node, operations: Collection[object]) -> bool:
    return node.op in ("call_function", "call_method") and node.target in operations
