"""The calls that can be deferred (pointwise, casts, reductions), and the graph of each."""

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

# These alias their input, draw random numbers or reshape an argument.
_NOT_POINTWISE = {"clone", "detach", "positive", "float", "bool", "prelu", "rrelu"}
_OPERATORS = """
    add radd iadd sub rsub isub mul rmul imul truediv rdiv rtruediv itruediv idiv pow rpow ipow
    neg abs lt le gt ge eq ne and or invert
""".split()  # noqa: SIM905
# Discontinuous primitives: a different rounding of an operand could change the result by a step.
_DISCONTINUOUS = frozenset({"lt", "le", "eq", "floor", "round", "sign"})
_CONTINUOUS = frozenset(ACTIVATIONS) - {"threshold", "hardshrink"}


def _torch_functions() -> frozenset[Any]:
    plain = {*FUNCTIONS, *ACTIVATIONS, "log_sigmoid"} - _NOT_POINTWISE
    names = [*plain, *[f"{name}_" for name in plain], *[f"__{name}__" for name in _OPERATORS]]
    places = (torch, Tensor, F, torch.special)
    return frozenset(filter(callable, [getattr(p, name, None) for p in places for name in names]))


def _reductions() -> dict[Any, Callable[..., Node]]:
    """The reductions along rows. Softmax is left out, because torch's is already one kernel."""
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
    """Dropout with seeds drawn at call time, so that deferring does not change the mask."""

    def __init__(self, p: float, seeds: Sequence[Any], inplace: bool) -> None:
        self.p, self.seeds, self.inplace = p, seeds, inplace
        self.key = SeededDropout, inplace

    def __call__(self, input: Tensor) -> Tensor:
        return pointwise(DROPOUT, input, self.p, *self.seeds)


def normalised(x: Any, mean: Any, scale: Any, shift: Any) -> Any:
    """The pointwise part of a norm, given its statistics. Like the norm, it saves its input."""
    if isinstance(x, Traced):
        return (x - mean) * scale + shift
    return pointwise(AFFINE, x, mean, scale, shift)


def argument(index: int) -> Node:
    """The variable for one of a call's arguments."""
    return Node("input", value=f"argument {index}")


def graph_of(
    func: Callable[..., Any], arguments: Sequence[Any], names: Sequence[str], example: Tensor | None
) -> Node:
    """The call's expression graph over the arguments that are nodes. The last few have `names`.

    Raises FormulaError or TypeError if no kernel can compute it.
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
        raise TypeError("The call does not return a single tensor.")
    return recording.node(result)


def cast_of(node: Node, source: torch.dtype, target: torch.dtype) -> Node:
    if source == torch.bool:
        return node
    return Node("float", node) if target == torch.float32 else Node("narrow", node, value=target)


def is_discontinuous(func: Any, nodes: Sequence[Node]) -> bool:
    is_continuous = getattr(func, "__name__", "").strip("_") in _CONTINUOUS or func in REDUCTIONS
    is_choice = getattr(func, "__name__", "").startswith(("where", "masked_fill"))
    is_own = type(func) is DispatchCache
    return not (is_continuous or is_choice or is_own) and any(n.op in _DISCONTINUOUS for n in nodes)


def call_with(function: Callable[..., Any], arguments: Sequence[Any], names: Sequence[str]) -> Any:
    """Call the function, passing the last `len(names)` arguments as keywords."""
    if not names:
        return function(*arguments)
    count = len(arguments) - len(names)
    return function(*arguments[:count], **dict(zip(names, arguments[count:], strict=True)))
