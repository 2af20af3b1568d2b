"""In a compiled graph: nonlin's products, and recomputing the activation or norm before each."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from nonlin.kernels.matmul import engines
from nonlin.models import thresholds
from nonlin.models.compiled.nodes import Linear, function_of, linear_of, shape_of, tensor_of
from nonlin.models.effects import named
from nonlin.models.operators import CASTS, POINTWISE, PRODUCTS, REDUCTIONS
from nonlin.models.views import VIEWS
from nonlin.ops.guard import version
from nonlin.ops.linear import operator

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
    """Under autocast the result is narrower than the operands."""
    tensors = map(tensor_of, (node, *filter(None, linear)))
    if not all(
        each is not None and each.is_cpu and each.dtype is torch.float32 for each in tensors
    ):
        return False
    *rows, features = shape_of(linear.input)
    return engines.engine_for(math.prod(rows), features, shape_of(node)[-1]) is not None


def _replace(node: Node, linear: Linear) -> None:
    if node.target is torch.addmm:
        with node.graph.inserting_before(node):
            linear = linear._replace(weight=node.graph.call_function(torch.t, (linear.weight,)))
    node.target, node.args, node.kwargs = operator.LINEAR, tuple(linear), {}


def _recompute(linear: Linear) -> None:
    """Forbid saving the input for the weight's gradient. The backend finds what to save instead."""
    nodes, weight = _back_to_source(linear.input), tensor_of(linear.weight)
    is_large = math.prod(shape_of(linear.input)) >= thresholds.DEFERRED
    if weight is None or not (weight.requires_grad and is_large and _is_cheap(nodes[-1])):
        return
    for node in nodes:
        node.meta |= {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": 0}
    # torch's caches know a graph by its code, which lacks the metadata.
    nodes[-1].name = f"recomputed_{nodes[-1].name}"


def _back_to_source(node: Node) -> list[Node]:
    """The node, and those before it through views and casts."""
    nodes = [node]
    while _keeps_values(nodes[-1]):
        nodes.append(nodes[-1].all_input_nodes[0])
    return nodes


def _may_change(operand: Node) -> bool:
    """Whether it is an input of the graph that someone may write to before backward."""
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
    """Whether it follows from what backward needs anyway. A sum would need both of its terms."""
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
