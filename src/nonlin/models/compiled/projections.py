"""In a compiled graph: use nonlin's products, and recompute the activation or norm before each."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from nonlin.models import thresholds
from nonlin.models.compiled.nodes import Linear, function_of, linear_of, shape_of, tensor_of
from nonlin.models.effects import named
from nonlin.models.operators import CASTS, POINTWISE, PRODUCTS, REDUCTIONS
from nonlin.models.views import VIEWS
from nonlin.ops.guard import version
from nonlin.ops.linear import has_engine, operator

_KEEP_VALUES = VIEWS | CASTS | {getattr}
_KEEP_VALUES |= named(Tensor, "detach unsqueeze expand expand_as view_as t chunk split unbind")


def rewrite(module: GraphModule) -> None:
    for node in list(module.graph.nodes):
        if (linear := linear_of(node)) is not None:
            _recompute(linear)
            if _gains(node, linear):
                _replace(node, linear)
    module.recompile()


def _gains(node: Node, linear: Linear) -> bool:
    """Whether nonlin's operator is faster. The result's dtype shows whether autocast is on."""
    tensors = map(tensor_of, (node, *filter(None, linear)))
    return operator.accepts(*tensors) and has_engine(shape_of(linear.input), shape_of(node)[-1])


def _replace(node: Node, linear: Linear) -> None:
    if node.target is torch.addmm:
        with node.graph.inserting_before(node):
            linear = linear._replace(weight=node.graph.call_function(torch.t, (linear.weight,)))
    node.target, node.args, node.kwargs = operator.LINEAR, tuple(linear), {}


def _recompute(linear: Linear) -> None:
    """Mark the layer's input as recomputed. The backend chooses what to save instead."""
    nodes, weight = _back_to_source(linear.input), tensor_of(linear.weight)
    is_large = math.prod(shape_of(linear.input)) >= thresholds.DEFERRED
    if weight is None or not (weight.requires_grad and is_large and _is_cheap(nodes[-1])):
        return
    for node in nodes:
        node.meta |= {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": 0}
    # torch's caches are keyed by the graph's code, which omits this metadata, so rename a node too.
    nodes[-1].name = f"recomputed_{nodes[-1].name}"


def _back_to_source(node: Node) -> list[Node]:
    """The node and its predecessors, back through views and casts."""
    nodes = [node]
    while _keeps_values(nodes[-1]):
        nodes.append(nodes[-1].all_input_nodes[0])
    return nodes


def _may_change(operand: Node) -> bool:
    """Whether the operand is a graph input that may be written to before backward."""
    source = _back_to_source(operand)[-1]
    if source.op.startswith("call") or (tensor := tensor_of(source)) is None:
        return False
    return not isinstance(tensor, torch.nn.Parameter) or version(tensor) > 0


def _keeps_values(node: Node) -> bool:
    if (function := function_of(node)) is F.dropout:
        return not _drops(*node.args, **node.kwargs)
    return function in _KEEP_VALUES


def _drops(
    input: object, p: object = 0.5, training: object = True, inplace: object = False
) -> bool:
    return bool(training and p)


def _is_cheap(node: Node) -> bool:
    """Whether the node can be recomputed from tensors that are saved anyway. A sum cannot."""
    function, result = function_of(node), tensor_of(node)
    large = [each for each in node.all_input_nodes if shape_of(each) == shape_of(node)]
    is_formula = function in POINTWISE or function in REDUCTIONS
    # A norm saves its input anyway.
    unsaved = node.all_input_nodes[function in REDUCTIONS :]
    return bool(
        is_formula
        and not any(map(_may_change, unsaved))
        and result is not None
        and result.requires_grad
        and len(large) <= 1 + (function in PRODUCTS)
    )
