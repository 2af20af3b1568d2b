"""The inputs of the gates inside `nn.LSTM`, `GRU` and `RNN`, which torch computes in one call."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nonlin.activations.rectifiers import relu
from nonlin.activations.saturating import sigmoid, tanh
from nonlin.formula import Formula
from nonlin.health import remedies
from nonlin.health.findings import Finding
from nonlin.models.mode import tensors_in

_SIGMOID, _TANH = sigmoid.formula, tanh.formula
GATES: dict[str, dict[str, Formula]] = {
    "lstm": {
        "input_gate": _SIGMOID,
        "forget_gate": _SIGMOID,
        "cell_gate": _TANH,
        "output_gate": _SIGMOID,
    },
    "gru": {"reset_gate": _SIGMOID, "update_gate": _SIGMOID, "new_gate": _TANH},
    "rnn_tanh": {"tanh": _TANH},
    "rnn_relu": {"relu": relu.formula},
}
_MOST_SEQUENCES = 32


class Gate(NamedTuple):
    name: str
    formula: Formula
    # A row for each sequence and step.
    input: Tensor
    # Which layer and direction it belongs to, as torch's names of weights end.
    suffix: str = ""


def is_recurrent(function: str) -> bool:
    return function.removesuffix("_cell") in GATES


def has_history(state: Tensor | Sequence[Tensor]) -> bool:
    return any(each.requires_grad for each in tensors_in([state]))


def detached(cell: str, steps: int) -> Finding:
    evidence = f"In none of its {steps} steps does a gradient pass to the state of the one before."
    return Finding("no_gradient", cell, "warning", 1.0, evidence, remedies.DETACH_LESS)


@torch.no_grad()
def gates_of(function: str, args: Sequence[Any]) -> Iterator[Gate]:
    """Run the call again, step by step, on some of its sequences and without dropout."""
    kind = function.removesuffix("_cell")
    if kind != function:
        x, state, *weights = args
        before, _ = _step(kind, x.float(), _as_list(state), [_float(each) for each in weights])
        yield from _named(kind, before, "")
        return
    if isinstance(args[1], Tensor) and not args[1].is_floating_point():
        data, sizes, state, weights, has_bias, layers, _, _, is_bidirectional = args
        steps = data.split(sizes.tolist())
    else:
        data, state, weights, has_bias, layers, _, _, is_bidirectional, batch_first = args
        steps = data.unbind(int(batch_first))
    steps, directions = [each[:_MOST_SEQUENCES].float() for each in steps], 1 + is_bidirectional
    groups = list(itertools.batched(map(_float, weights), len(weights) // (layers * directions)))
    for layer in range(layers):
        outputs = []
        for direction in range(directions):
            index, order = layer * directions + direction, -1 if direction else 1
            own = [*groups[index][:2], *[None] * (0 if has_bias else 2), *groups[index][2:]]
            start = [each[index, :_MOST_SEQUENCES].clone() for each in _as_list(state)]
            before, hidden = _sweep(kind, steps[::order], start, own)
            outputs.append(hidden[::order])
            yield from _named(kind, before, f"_l{layer}" + "_reverse" * direction)
        steps = [torch.cat(each, 1) for each in zip(*outputs, strict=True)]


def _sweep(
    kind: str, steps: Sequence[Tensor], state: list[Tensor], weights: Sequence[Any]
) -> tuple[Tensor, list[Tensor]]:
    """Packed sequences are sorted by length, so each step has the first few of them."""
    inputs, hidden = [], []
    for x in steps:
        before, new = _step(kind, x, [each[: len(x)] for each in state], weights)
        for old, each in zip(state, new, strict=True):
            old[: len(x)] = each
        inputs.append(before)
        hidden.append(new[0])
    return torch.cat(inputs), hidden


def _step(
    kind: str, x: Tensor, state: Sequence[Tensor], weights: Sequence[Any]
) -> tuple[Tensor, list[Tensor]]:
    """The inputs of all gates side by side, and the next state."""
    padded: list[Any] = [*weights, None, None, None]
    of_input, of_hidden, input_bias, hidden_bias, projection = padded[:5]
    fed, recurring = F.linear(x, of_input, input_bias), F.linear(state[0], of_hidden, hidden_bias)
    before = fed + recurring
    if kind == "lstm":
        i, f, g, o = before.chunk(4, 1)
        cell = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
        hidden = o.sigmoid() * cell.tanh()
        return before, [hidden if projection is None else F.linear(hidden, projection), cell]
    if kind == "gru":
        reset, update, _ = before.chunk(3, 1)
        new = fed.chunk(3, 1)[2] + reset.sigmoid() * recurring.chunk(3, 1)[2]
        hidden = torch.lerp(new.tanh(), state[0].to(new.dtype), update.sigmoid())
        return torch.cat([reset, update, new], 1), [hidden]
    return before, [before.tanh() if kind == "rnn_tanh" else before.relu()]


def _named(kind: str, before: Tensor, suffix: str) -> Iterator[Gate]:
    parts = before.chunk(len(GATES[kind]), 1)
    for (name, formula), part in zip(GATES[kind].items(), parts, strict=True):
        yield Gate(name, formula, part, suffix)


def _as_list(state: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [each.float() for each in tensors_in([state])]


def _float(weight: Tensor | None) -> Tensor | None:
    return None if weight is None else weight.float()
