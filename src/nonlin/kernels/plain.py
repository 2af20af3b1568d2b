"""A formula as plain torch operations, for every tensor and mode that a kernel cannot serve.

torch.compile traces this file. It sees a formula only by its key, and as a tape of plain data.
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

# An operation, the positions of its arguments, its value if it has one, and the positions
# that no later step reads.
type Step = tuple[str, tuple[int, ...], Any, tuple[int, ...]]

SIXTEEN_BIT = (torch.bfloat16, torch.float16)
_LARGEST = torch.finfo(torch.float32).max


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
# The positions in which these take a Python number, beside a tensor in another.
_TAKES_NUMBERS = {
    **dict.fromkeys(("add", "sub", "mul", "div", "pow", *COMPARISONS), (0, 1)),
    **dict.fromkeys(("clamp_min", "clamp_max"), (1,)),
    "where": (1, 2),
}


def constant_to_compiler[Function: Callable[..., Any]](function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the second that its import takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def evaluate(key: str, values: Sequence[Any], dtype: torch.dtype | None) -> Tensor:
    """The value for a result of `dtype`, not yet rounded to it.

    It is computed in float32 or in the widest dtype among the values. Without a dtype, as under
    torch.fx, nothing is converted.
    """
    tensors = [value for value in values if not isinstance(value, (int, float))]
    narrow, working, first = dtype in SIXTEEN_BIT, dtype, tensors[0]
    if dtype is not None and dtype.is_floating_point:
        is_wide = any(tensor.dtype == torch.float64 for tensor in tensors)
        working = torch.float64 if is_wide else torch.float32
    slots: list[Any] = [_as_tensor(value, first, working) for value in values]
    for op, positions, number, finished in _tape(key, narrow):
        args = [slots[position] for position in positions]
        for position in finished:
            slots[position] = None
        if op == "constant":
            slots.append(_held_by(working, number))
        elif op == "tensor":
            slots.append(_as_tensor(args[0], first, working))
        elif op == "narrow":
            slots.append(args[0].to(number or dtype).to(working))
        elif op == "spread":
            slots.append(args[0] + torch.zeros_like(args[1]))
        elif op == "copy":
            slots.append(args[0].clone())
        else:
            slots.append(_IN_TORCH[op](*args))
    return slots[-1]


def _held_by(dtype: torch.dtype | None, number: Any) -> Any:
    """The number in a form that torch takes beside a tensor of `dtype`."""
    if dtype == torch.float32 and abs(number) > _LARGEST:
        return number * math.inf
    return number if dtype is None or dtype.is_floating_point or number % 1 else int(number)


def _as_tensor(value: Any, beside: Tensor, dtype: torch.dtype | None) -> Tensor:
    if not isinstance(value, (int, float)):
        return value if dtype is None or value.dtype == dtype else value.to(dtype)
    if dtype is None:
        return beside.new_full((), value)
    return torch.full((), _held_by(dtype, value), dtype=dtype, device=beside.device)


@constant_to_compiler
def only_selects(key: str) -> bool:
    """Whether the formula picks among its variables and whole numbers, so integers stay such."""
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
            body = Node("spread", body, variable)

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
    """The arguments, with a constant made a tensor where torch takes no number for it."""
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
