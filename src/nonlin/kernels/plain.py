"""Evaluating a formula with plain torch operations. The fallback uses this.

torch.compile traces this file, so it gets a formula only as a key and as a tape of plain data.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nonlin.formula import Formula
from nonlin.formula.graph import COMPARISONS, Node, variables, walk
from nonlin.formula.primitives import PRIMITIVES, SELECTIONS
from nonlin.kernels.preparation import prepare

# An operation, the slots of its arguments, its value if any, and the slots that can be freed.
type Step = tuple[str, tuple[int, ...], Any, tuple[int, ...]]

SIXTEEN_BIT = (torch.bfloat16, torch.float16)
_FLOAT32_MAX = torch.finfo(torch.float32).max


def _sigmoid_plus_slope(u: Tensor, k: Tensor) -> Tensor:
    rising, falling = torch.sigmoid(u), torch.sigmoid(-u)
    return rising * torch.where(rising * falling == 0, 1, 1 + k * falling)


def _erfc_plus_slope(u: Tensor, k: Tensor) -> Tensor:
    gauss = torch.exp(-u * u)
    return torch.erfc(u) + torch.where(gauss == 0, 0, k * gauss)


_IN_TORCH: dict[str, Callable[..., Any]] = {
    **{name: primitive.in_torch for name, primitive in PRIMITIVES.items()},
    "sigmoid_plus_slope": _sigmoid_plus_slope,
    "erfc_plus_slope": _erfc_plus_slope,
    "row_sum": lambda u: u.sum(-1, keepdim=True),
    "row_max": lambda u: u.amax(-1, keepdim=True),
}
# The argument positions that accept a Python number, provided another argument is a tensor.
_TAKES_NUMBERS = {
    **dict.fromkeys(("add", "sub", "mul", "div", "pow", *COMPARISONS), (0, 1)),
    **dict.fromkeys(("clamp_min", "clamp_max"), (1,)),
    "where": (1, 2),
}


def constant_to_compiler[Function: Callable[..., Any]](function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without importing Dynamo, which takes a second."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def evaluate(key: str, values: Sequence[Any], dtype: torch.dtype | None) -> Tensor:
    """The formula's value for a result of `dtype`, before it is rounded to that dtype.

    It is computed in float32, or in float64 if any value has that dtype. If `dtype` is None, as
    under torch.fx, nothing is converted.
    """
    tensors = [value for value in values if not isinstance(value, (int, float))]
    narrow, compute_dtype, first = dtype in SIXTEEN_BIT, dtype, tensors[0]
    if dtype is not None and dtype.is_floating_point:
        is_wide = any(tensor.dtype == torch.float64 for tensor in tensors)
        compute_dtype = torch.float64 if is_wide else torch.float32
    slots: list[Any] = [_as_tensor(value, first, compute_dtype) for value in values]
    for op, positions, number, freed in _tape(key, narrow):
        args = [slots[position] for position in positions]
        for position in freed:
            slots[position] = None
        if op == "constant":
            slots.append(_as_scalar(compute_dtype, number))
        elif op == "tensor":
            slots.append(_as_tensor(args[0], first, compute_dtype))
        elif op == "narrow":
            slots.append(args[0].to(number or dtype).to(compute_dtype))
        elif op == "broadcast":
            slots.append(args[0] + torch.zeros_like(args[1]))
        elif op == "copy":
            slots.append(args[0].clone())
        else:
            slots.append(_IN_TORCH[op](*args))
    return slots[-1]


def _as_scalar(dtype: torch.dtype | None, number: Any) -> Any:
    """The number in a form that torch accepts in an operation with a tensor of `dtype`."""
    if dtype == torch.float32 and abs(number) > _FLOAT32_MAX:
        return number * math.inf
    return number if dtype is None or dtype.is_floating_point or number % 1 else int(number)


def _as_tensor(value: Any, like: Tensor, dtype: torch.dtype | None) -> Tensor:
    if not isinstance(value, (int, float)):
        return value if dtype is None or value.dtype == dtype else value.to(dtype)
    if dtype is None:
        return like.new_full((), value)
    return torch.full((), _as_scalar(dtype, value), dtype=dtype, device=like.device)


@constant_to_compiler
def only_selects(key: str) -> bool:
    """Whether the formula only selects among variables and integers, so integers stay integers."""
    nodes = walk(Formula.by_key(key).outputs)
    return all(
        node.op in SELECTIONS if node.args else float(node.number or 0).is_integer()
        for node in nodes
    )


@constant_to_compiler
def _tape(key: str, narrow: bool) -> tuple[Step, ...]:
    formula = Formula.by_key(key)
    if ("tape", narrow) not in formula.cache:
        formula.cache["tape", narrow] = _record(formula, narrow)
    return formula.cache["tape", narrow]


def _record(formula: Formula, narrow: bool) -> tuple[Step, ...]:
    (body,) = prepare(formula, narrow)
    if not body.args or body.op == "detach":
        body = Node("copy", body)
    for variable in formula.variables:
        if variable not in variables(body):
            body = Node("broadcast", body, variable)

    slots = {variable: position for position, variable in enumerate(formula.variables)}
    steps: list[tuple[str, tuple[int, ...], Any]] = []

    def place(node: Node) -> int:
        if node not in slots:
            positions = tuple(map(place, _with_tensors(node)))
            slots[node] = len(formula.variables) + len(steps)
            steps.append((node.op, positions, node.value))
        return slots[node]

    for node in walk([body]):
        place(node)
    last_use = {position: step for step in steps for position in step[1]}
    return tuple((*step, tuple(p for p in step[1] if last_use[p] is step)) for step in steps)


def _are_numbers(nodes: Sequence[Node]) -> bool:
    return all(node.number is not None for node in nodes)


def _with_tensors(node: Node) -> tuple[Node, ...]:
    """The node's arguments, with a tensor for each constant that torch rejects as a number."""
    if node.op == "tensor":
        return node.args
    allowed = _TAKES_NUMBERS.get(node.op, ())
    if node.op == "confine" and _are_numbers(node.args[1:]):
        allowed = (1, 2)
    elif len(allowed) > 1 and _are_numbers([node.args[position] for position in allowed]):
        allowed = ()
    return tuple(
        Node("tensor", arg) if arg.number is not None and position not in allowed else arg
        for position, arg in enumerate(node.args)
    )
