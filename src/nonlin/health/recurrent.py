"""The inputs of the gates inside `nn.LSTM`, `GRU` and `RNN`, which torch computes in one call."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nonlin.activations.catalogue.rectifiers import relu
from nonlin.activations.catalogue.saturating import sigmoid, tanh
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
_MAX_SEQUENCES = 32


class Gate(NamedTuple):
    name: str
    formula: Formula
    # A row for each sequence and step.
    input: Tensor
    # The layer and direction, as in torch's weight names: "_l0_reverse".
    suffix: str = ""


def is_recurrent(function: str) -> bool:
    return function.removesuffix("_cell") in GATES


def requires_grad(state: Tensor | Sequence[Tensor]) -> bool:
    return any(each.requires_grad for each in tensors_in([state]))


def detached(cell: str, steps: int) -> Finding:
    evidence = f"The state is detached at all {steps} steps, so no gradient flows back in time."
    return Finding("no_gradient", cell, "warning", 1.0, evidence, remedies.DETACH_LESS)


@torch.no_grad()
def gates_of(function: str, args: Sequence[Any]) -> Iterator[Gate]:
    """Recompute the call step by step, on some of its sequences and without dropout."""
    kind = function.removesuffix("_cell")
    if kind != function:
        x, state, *weights = args
        pre_activation, _ = _step(
            kind, x.float(), _as_list(state), [_float(each) for each in weights]
        )
        yield from _named(kind, pre_activation, "")
        return
    if isinstance(args[1], Tensor) and not args[1].is_floating_point():
        data, sizes, state, weights, has_bias, layers, _, _, is_bidirectional = args
        steps = data.split(sizes.tolist())
    else:
        data, state, weights, has_bias, layers, _, _, is_bidirectional, batch_first = args
        steps = data.unbind(int(batch_first))
    steps, directions = [each[:_MAX_SEQUENCES].float() for each in steps], 1 + is_bidirectional
    groups = list(itertools.batched(map(_float, weights), len(weights) // (layers * directions)))
    for layer in range(layers):
        outputs = []
        for direction in range(directions):
            index, order = layer * directions + direction, -1 if direction else 1
            own = [*groups[index][:2], *[None] * (0 if has_bias else 2), *groups[index][2:]]
            start = [each[index, :_MAX_SEQUENCES].clone() for each in _as_list(state)]
            pre_activation, hidden = _run_layer(kind, steps[::order], start, own)
            outputs.append(hidden[::order])
            yield from _named(kind, pre_activation, f"_l{layer}" + "_reverse" * direction)
        steps = [torch.cat(each, 1) for each in zip(*outputs, strict=True)]


def _run_layer(
    kind: str, steps: Sequence[Tensor], state: list[Tensor], weights: Sequence[Any]
) -> tuple[Tensor, list[Tensor]]:
    """Run one direction of one layer. Packed sequences are sorted, so a step has the first rows."""
    inputs, hidden = [], []
    for x in steps:
        pre_activation, new = _step(kind, x, [each[: len(x)] for each in state], weights)
        for old, each in zip(state, new, strict=True):
            old[: len(x)] = each
        inputs.append(pre_activation)
        hidden.append(new[0])
    return torch.cat(inputs), hidden


def _step(
    kind: str, x: Tensor, state: Sequence[Tensor], weights: Sequence[Any]
) -> tuple[Tensor, list[Tensor]]:
    """The inputs of all gates side by side, and the next state."""
    padded: list[Any] = [*weights, None, None, None]
    weight_ih, weight_hh, bias_ih, bias_hh, projection = padded[:5]
    from_input, from_hidden = (
        F.linear(x, weight_ih, bias_ih),
        F.linear(state[0], weight_hh, bias_hh),
    )
    pre_activation = from_input + from_hidden
    if kind == "lstm":
        i, f, g, o = pre_activation.chunk(4, 1)
        cell = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
        hidden = o.sigmoid() * cell.tanh()
        return pre_activation, [
            hidden if projection is None else F.linear(hidden, projection),
            cell,
        ]
    if kind == "gru":
        reset, update, _ = pre_activation.chunk(3, 1)
        new = from_input.chunk(3, 1)[2] + reset.sigmoid() * from_hidden.chunk(3, 1)[2]
        hidden = torch.lerp(new.tanh(), state[0].to(new.dtype), update.sigmoid())
        return torch.cat([reset, update, new], 1), [hidden]
    return pre_activation, [pre_activation.tanh() if kind == "rnn_tanh" else pre_activation.relu()]


def _named(kind: str, pre_activation: Tensor, suffix: str) -> Iterator[Gate]:
    parts = pre_activation.chunk(len(GATES[kind]), 1)
    for (name, formula), part in zip(GATES[kind].items(), parts, strict=True):
        yield Gate(name, formula, part, suffix)


def _as_list(state: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [each.float() for each in tensors_in([state])]


def _float(weight: Tensor | None) -> Tensor | None:
    return None if weight is None else weight.float()
