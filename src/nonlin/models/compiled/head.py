"""Splitting an output head and its loss off a compiled graph, to run them under a `FusionMode`.

A graph has to compute every tensor that it returns, and a model returns its logits. Outside the
graph they can stay deferred until they are read.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Graph, GraphModule, Node

from nonlin import internals
from nonlin.models import logits, thresholds
from nonlin.models.compiled.nodes import function_of, linear_of, shape_of, tensor_of
from nonlin.models.operators import CASTS, POINTWISE
from nonlin.models.views import VIEWS

_NUMBERS = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


class Split(NamedTuple):
    """The split-off end of a graph. It takes the graph's `inputs`, then all outputs of the rest."""

    module: GraphModule
    inputs: list[int]

    def arguments(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        return [*[inputs[index] for index in self.inputs], *outputs]


def split_off(module: GraphModule) -> Split | None:
    """Remove the last projection and all later nodes, if it is a head with deferrable logits."""
    graph, nodes = module.graph, list(module.graph.nodes)
    head = next(filter(linear_of, reversed(nodes)), None)
    if head is None or not _is_head(head):
        return None
    body, tail = nodes[: nodes.index(head)], nodes[nodes.index(head) :]
    later = set(tail)
    used = [node for node in body if not later.isdisjoint(node.users)]
    autocasts = [node for node in used if node.target is internals.enter_autocast]
    results = [node for node in used if node.op.startswith("call") and node not in autocasts]
    if not results or not _can_split(body, results):
        return None

    end, copies = Graph(), dict[Node, Node]()
    placeholders = graph.find_nodes(op="placeholder", sort=True)
    inputs = [index for index, node in enumerate(placeholders) if node in used]
    for node in (*[placeholders[index] for index in inputs], *results):
        copies[node] = end.placeholder(node.name)
    for node in (*[each for each in used if each not in copies], *tail):
        copies[node] = end.node_copy(node, copies.__getitem__)
    split = Split(GraphModule(module, end), inputs)

    for node in reversed(tail):
        graph.erase_node(node)
    for node in reversed(autocasts):
        graph.call_function(internals.exit_autocast, (node,))
    graph.output(tuple(results))
    return split


def _is_head(node: Node) -> bool:
    """Whether the result is used only by a loss or, if it requires grad, only as an output."""
    result, linear = tensor_of(node), linear_of(node)
    if result is None or linear is None or node.target is not F.linear:
        return False
    if math.prod(shape_of(node)) < thresholds.on(result.is_cpu, thresholds.LOSS):
        return False
    reached, has_loss = [node], False
    for user in (user for each in reached for user in each.users if user not in reached):
        function = function_of(user)
        has_loss |= function is F.cross_entropy
        if function in POINTWISE or function in CASTS or function in VIEWS:
            reached.append(user)
        elif function is not F.cross_entropy and user.op != "output" and not _is_size(user):
            return False
    return has_loss or (result.requires_grad and logits.is_head(shape_of(linear.weight)))


def _is_size(node: Node) -> bool:
    return isinstance(node.meta.get("example_value"), torch.Size | torch.SymInt)


def _can_split(body: list[Node], results: list[Node]) -> bool:
    """Whether only tensors and numbers cross the split, and grad mode is as it was at the start."""
    modes = [node.args[0] for node in body if node.target is internals.set_grad_enabled]
    return modes[-1:] in ([], [torch.is_grad_enabled()]) and all(
        isinstance(node.meta.get("example_value"), _NUMBERS) for node in results
    )
