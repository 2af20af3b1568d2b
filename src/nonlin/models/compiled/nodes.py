"""Reading the nodes of a graph that Dynamo has traced."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from nonlin.models import patches


class Linear(NamedTuple):
    input: Node
    weight: Node
    bias: Node | None = None


def function_of(node: Node) -> Any:
    """The function as a `TorchFunctionMode` would get it, or None if the node is not a call."""
    if node.op == "call_method":
        return getattr(Tensor, str(node.target), None)
    if node.op != "call_function":
        return None
    if getattr(node.target, "__module__", None) == "_operator":
        return getattr(Tensor, f"__{node.target.__name__.strip('_')}__", None)  # type: ignore[union-attr]
    return node.target


def tensor_of(node: object) -> Tensor | None:
    """The FakeTensor for the node's result, or None if that is not a plain strided tensor."""
    value = node.meta.get("example_value") if isinstance(node, Node) else None
    return value if patches.is_fake(value) and value.layout == torch.strided else None


def shape_of(node: Node) -> tuple[int, ...]:
    tensor = tensor_of(node)
    return () if tensor is None else tuple(map(patches.size_hint, tensor.shape))


def linear_of(node: Node) -> Linear | None:
    """The operands of `F.linear`, or of `torch.addmm`, whose weight is transposed."""
    function = function_of(node)
    operands: Any = node.args
    if function is F.linear and node.kwargs.keys() <= {"bias"} and len(operands) > 1:
        found = Linear(*operands, **node.kwargs)  # type: ignore[arg-type]
    elif function is torch.addmm and len(operands) == 3 and not node.kwargs:
        found = Linear(operands[1], operands[2], operands[0])
    else:
        return None
    are_plain = all(tensor_of(each) is not None for each in (node, *filter(None, found)))
    has_bias = found.bias is None or shape_of(found.bias) == shape_of(node)[-1:]
    is_matrix = len(shape_of(found.weight)) == 2 and len(shape_of(node)) > 1
    return found if are_plain and has_bias and is_matrix else None
