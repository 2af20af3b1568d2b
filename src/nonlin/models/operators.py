"""The calls that can be deferred, and the graph of each: pointwise ones, casts and reductions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nonlin.activations.random import DROPOUT
from nonlin.formula.graph import Node
from nonlin.formula.recording import Recording
from nonlin.formula.reductions import ALONG_ROWS
from nonlin.formula.traced import Traced, call_traced
from nonlin.formula.vocabulary import ACTIVATIONS, FUNCTIONS
from nonlin.internals import with_torch_function
from nonlin.ops import pointwise
from nonlin.ops.dispatch_cache import DispatchCache
from nonlin.ops.moments import AFFINE

CASTS = frozenset({Tensor.to, Tensor.type, Tensor.float, Tensor.half, Tensor.bfloat16})

# These alias, draw random numbers, or give a tensor a shape of their own.
_NOT_POINTWISE = {"clone", "detach", "positive", "float", "bool", "prelu", "rrelu"}
_OPERATORS = """
    add radd iadd sub rsub isub mul rmul imul truediv rdiv rtruediv itruediv idiv pow rpow ipow
    neg abs lt le gt ge eq ne and or invert
""".split()  # noqa: SIM905
# Rounding an operand differently could move the result a whole step.
_JUMPS = frozenset({"lt", "le", "eq", "floor", "round", "sign"})
_CONTINUOUS = frozenset(ACTIVATIONS) - {"threshold", "hardshrink"}


def _torch_functions() -> frozenset[Any]:
    plain = {*FUNCTIONS, *ACTIVATIONS, "log_sigmoid"} - _NOT_POINTWISE
    names = [*plain, *[f"{name}_" for name in plain], *[f"__{name}__" for name in _OPERATORS]]
    places = (torch, Tensor, F, torch.special)
    return frozenset(filter(callable, [getattr(p, name, None) for p in places for name in names]))


def _reductions() -> dict[Any, Callable[..., Node]]:
    """torch's softmax is one kernel as it is."""
    names = ALONG_ROWS.keys() - {"softmax"}
    found = {
        getattr(p, name): name for p in (torch, Tensor, F) for name in names if hasattr(p, name)
    }
    found |= dict.fromkeys((torch.linalg.norm, torch.linalg.vector_norm), "norm")
    return {func: ALONG_ROWS[name] for func, name in found.items()}


POINTWISE, REDUCTIONS = _torch_functions(), _reductions()
PRODUCTS = frozenset({torch.mul, torch.multiply, Tensor.mul, Tensor.mul_, Tensor.multiply})
PRODUCTS |= {Tensor.__mul__, Tensor.__rmul__, Tensor.__imul__}
DEFERRABLE = POINTWISE | CASTS | {*REDUCTIONS, F.linear, Tensor.contiguous}


class SeededDropout:
    """Dropout with the seeds drawn at its call, so that its mask is the same however it runs."""

    def __init__(self, p: float, seeds: Sequence[Any], inplace: bool) -> None:
        self.p, self.seeds, self.inplace = p, seeds, inplace
        self.key = SeededDropout, inplace

    def __call__(self, input: Tensor) -> Tensor:
        return pointwise(DROPOUT, input, self.p, *self.seeds)


def normalised(x: Any, mean: Any, scale: Any, shift: Any) -> Any:
    """What is left of a norm once its statistics are known. Like the norm, it saves its input."""
    if isinstance(x, Traced):
        return (x - mean) * scale + shift
    return pointwise(AFFINE, x, mean, scale, shift)


def argument(index: int) -> Node:
    """The variable for one of a call's arguments."""
    return Node("input", value=f"argument {index}")


def graph_of(
    func: Callable[..., Any], arguments: Sequence[Any], names: Sequence[str], example: Tensor | None
) -> Node:
    """What the call computes from the arguments that are nodes. The last few have `names`.

    It raises FormulaError or TypeError if no kernel computes that.
    """
    if func in REDUCTIONS:
        assert example is not None
        return call_with(REDUCTIONS[func], [example.ndim, *arguments], names)
    recording = Recording(example)
    given = [Traced(each, recording) if isinstance(each, Node) else each for each in arguments]
    with torch.enable_grad(), with_torch_function():
        run = func if type(func) is DispatchCache else lambda *a, **k: call_traced(func, a, k)
        result = call_with(run, given, names)
    if not isinstance(result, Traced):
        raise TypeError("It does not give one tensor.")
    return recording.node(result)


def cast_of(node: Node, source: torch.dtype, target: torch.dtype) -> Node:
    if source == torch.bool:
        return node
    return Node("float", node) if target == torch.float32 else Node("narrow", node, value=target)


def jumps(func: Any, nodes: Sequence[Node]) -> bool:
    is_continuous = getattr(func, "__name__", "").strip("_") in _CONTINUOUS or func in REDUCTIONS
    is_choice = getattr(func, "__name__", "").startswith(("where", "masked_fill"))
    is_own = type(func) is DispatchCache
    return not (is_continuous or is_choice or is_own) and any(n.op in _JUMPS for n in nodes)


def call_with(function: Callable[..., Any], arguments: Sequence[Any], names: Sequence[str]) -> Any:
    """Call it with the last few arguments by name."""
    if not names:
        return function(*arguments)
    count = len(arguments) - len(names)
    return function(*arguments[:count], **dict(zip(names, arguments[count:], strict=True)))
