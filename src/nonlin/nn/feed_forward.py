"""A transformer's feed-forward block that keeps only its input and pre-activations."""

from contextlib import nullcontext
from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nonlin.activations.activation import Activation
from nonlin.activations.module import ActivationModule
from nonlin.activations.rectifiers import relu, relu2
from nonlin.activations.registry import get
from nonlin.formula import Formula
from nonlin.formula.silence import silent_range
from nonlin.internals import next_sequence_nr, transforms_are_active
from nonlin.nn.random import Dropout
from nonlin.nn.standard import ReLU
from nonlin.ops import pointwise, sparse, uses_kernel
from nonlin.ops.guard import has_hooks, is_traced, needs_grad, uses_operator
from nonlin.ops.linear import (
    Applied,
    Projection,
    can_project,
    evaluate,
    fits_epilogue,
    is_worth_projecting,
    operator,
    projection_of,
    tensors_of,
)
from nonlin.ops.noise import draw_seeds, dropped
from nonlin.ops.recompute import note_edits, recomputing

_RELU, _RELU2 = relu.formula, relu2.formula
# Below this many hidden values, a kernel and recomputation cost more than two of torch's passes.
_FEW_VALUES = 2**17
_FEW_INPUTS = 2**13


class FeedForward(nn.Module):
    """down(dropout(activation(up(x)))) or, gated, down(dropout(activation(gate(x)) · up(x))).

    The activation, the gate and dropout are one pass, whose result is not held for backward but
    computed again there. `gate`, `up` and `down` are ordinary `torch.nn.Linear` layers. On the CPU,
    where few units of a ReLU or its like are active, the matrix products skip the others.

    Args:
        features: The width of the input and the output.
        hidden: The hidden width. By default 4 · features or, gated, 2/3 of that rounded up to a
            multiple of 8, for about the same number of parameters.
        activation: A name, a formula's text, an activation, or a module.
        chunk: Work through this many tokens at a time and keep only the input. Backward then
            repeats the first projections.
    """

    def __init__(
        self,
        features: int,
        hidden: int | None = None,
        activation: str | Activation | nn.Module = "gelu",
        gated: bool = False,
        bias: bool = True,
        dropout: float = 0.0,
        chunk: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, size in (("features", features), ("hidden", hidden), ("chunk", chunk)):
            if (size is not None or name == "features") and not (
                isinstance(size, Integral) and size > 0
            ):
                raise ValueError(f"{name} must be a positive integer, but got {size!r}.")
        if (
            isinstance(activation, ActivationModule)
            and activation.has_channels
            and activation.dim != -1
        ):
            raise ValueError(
                "The hidden units are the last dimension, but the activation has its channels "
                f"along dim={activation.dim}. Make it with dim=-1."
            )
        hidden = hidden or (8 * -(-features // 3) if gated else 4 * features)
        self.gate = nn.Linear(features, hidden, bias, device, dtype) if gated else None
        self.up = nn.Linear(features, hidden, bias, device, dtype)
        is_module = isinstance(activation, nn.Module)
        self.activation: nn.Module = activation if is_module else get(activation).module()  # type: ignore[arg-type, assignment]
        self.dropout = Dropout(dropout)
        self.down = nn.Linear(hidden, features, bias, device, dtype)
        self.chunk = chunk and int(chunk)

    def forward(self, input: Tensor) -> Tensor:
        if self.chunk is None:
            return self._block(input)
        pieces = input.reshape(-1, input.shape[-1]).split(self.chunk)
        if transforms_are_active():  # torch.func cannot pass through a checkpoint.
            results = [self._block(piece) for piece in pieces]
        else:
            results = [checkpoint(self._block, piece, use_reentrant=False) for piece in pieces]
        return torch.cat(results).view(*input.shape[:-1], results[0].shape[-1])

    def _block(self, input: Tensor) -> Tensor:
        # Attributes take a twentieth of one token's time to look up.
        layers: Any = self._modules
        gate, up, down = layers.get("gate"), layers["up"], layers["down"]
        first = up if gate is None else gate
        if _is_decoding(input) and "activation" in layers and "dropout" in layers:
            hidden = layers["activation"](first(input))
            return down(layers["dropout"](hidden if gate is None else hidden * up(input)))
        if uses_operator(input) and not any(has_hooks(each) for each in self.children()):
            return self._compiled(input)
        if is_worth_projecting(input):
            projection = _projection(first, input)
            if projection is not None and (output := self._as_one(projection)) is not None:
                return output
            first, up, down = (partial(_projected, layer) for layer in (first, up, down))
        before = first(input)
        bound = _bound(layers, before)
        if bound is not None:
            if (output := self._sparsely(input, before, *bound)) is not None:
                return output
            if _is_left_to_torch(*bound, before, gate is not None):
                hidden = torch.relu(before) if bound[0] is _RELU else torch.relu(before) ** 2
                return down(hidden if gate is None else hidden * up(input))
        factors = [before] if gate is None else [before, up(input)]
        if not uses_kernel(*factors):
            return down(self._step_by_step(*factors))
        # A hook could edit the hidden values through `.data`, which a recomputation would miss.
        recomputes = needs_grad(factors) and not any(map(has_hooks, self.children()))
        with recomputing(next_sequence_nr()) if recomputes else nullcontext():
            if bound is None:
                return down(self._step_by_step(*factors))
            formula, values = _hidden(*bound, *factors)
            return down(pointwise(formula, *values))

    def _compiled(self, input: Tensor) -> Tensor:
        """The pointwise work is left to the compiler, which is told to recompute it."""
        layers = [self.up] if self.gate is None else [self.gate, self.up]
        factors = [_by_operator(layer, input) for layer in layers]
        is_formula = type(self.activation).forward is ActivationModule.forward
        is_fixed = type(self.dropout) is Dropout and not (self.dropout.training and self.dropout.p)
        if is_formula and is_fixed:
            hidden = checkpoint(self._step_by_step, *factors, use_reentrant=False)
        else:
            hidden = self._step_by_step(*factors)
        return _by_operator(self.down, hidden)

    def _as_one(self, first: Projection) -> Tensor | None:
        """The output of one block operation, or None if one of the modules must be called."""
        input: Any = first.input
        down, shape = self.down, first.shape
        up = [] if self.gate is None else [_projection(self.up, input)]
        if None in up or any(each and each.shape != shape for each in up):
            return None
        if not sparse.is_plain_linear(down) or not can_project(shape, down.weight, down.bias):
            return None
        bound = _bound(self._modules, input.new_empty(()).expand(shape))
        if bound is None or not fits_epilogue(*bound[:2], shape):
            return None
        before: Any = first
        if silent_range(*bound[:2]) is not None:
            before = evaluate(first)
            if (output := self._sparsely(input, before, *bound)) is not None:
                return output
        return evaluate(Projection(_hidden(*bound, before, *up), down.weight, down.bias))

    def _sparsely(
        self, input: Tensor, before: Tensor, formula: Formula, values: list[Any], rate: float
    ) -> Tensor | None:
        """The output from the active units alone, or None if that would not be right or quick."""
        silent = silent_range(formula, values) if sparse.is_large(before, input) else None
        if silent is None or not sparse.seems_sparse(before, input.shape[-1], silent):
            return None
        layers = [self.up, self.down] if self.gate is None else [self.gate, self.up, self.down]
        if not all(map(sparse.is_plain_linear, layers)):
            return None
        first, *up, down = (sparse.Weights(layer.weight, layer.bias) for layer in layers)
        hidden = sparse.activated(formula, values, silent, before, input, first)
        if hidden and up:
            hidden = hidden.times(input, *up)
        hidden = hidden and hidden.dropped(rate)
        return None if hidden is None else hidden.projected(down)

    def _step_by_step(self, before: Tensor, up: Tensor | None = None) -> Tensor:
        hidden = self.activation(before)
        if uses_kernel(hidden):
            note_edits([hidden])
        return self.dropout(hidden if up is None else hidden * up)

    def extra_repr(self) -> str:
        return "" if self.chunk is None else f"chunk={self.chunk}"


def _is_decoding(input: Tensor) -> bool:
    """A few tokens without gradients are not worth fusing. In 16 bits they would round twice."""
    if torch.is_grad_enabled() or is_traced() or type(input) is not Tensor:
        return False
    is_float32 = input.dtype is torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_float32 and input.is_cpu and input.numel() < _FEW_INPUTS


def _bound(layers: Any, before: Tensor) -> tuple[Formula, list[Any], float] | None:
    """The activation's formula, its values and the rate of dropout, unless they must be called."""
    activation, dropout = layers.get("activation"), layers.get("dropout")
    if activation is None or type(dropout) is not Dropout or not uses_kernel():
        return None
    if type(before) is not Tensor or dropout.p == 1 or has_hooks(activation) or has_hooks(dropout):
        return None
    rate, kind = float(dropout.p) if dropout.training else 0.0, type(activation)
    function = activation.activation if kind is ActivationModule else None
    if function is relu or function is relu2 or kind in (nn.ReLU, ReLU):
        return _RELU2 if function is relu2 else _RELU, [], rate
    # A subclass with a forward of its own computes something other than its formula.
    is_ours = kind.forward is ActivationModule.forward and uses_kernel(before)
    bound = activation.bound(before) if is_ours else None
    return None if bound is None else (bound[0], bound[1], rate)


def _is_left_to_torch(
    formula: Formula, values: list[Any], rate: float, before: Tensor, gated: bool
) -> bool:
    """At any size, torch's ReLU alone is as quick as a kernel and keeps no more."""
    if rate or values or (formula is not _RELU and formula is not _RELU2):
        return False
    return (formula is _RELU and not gated) or before.numel() < _FEW_VALUES


def _hidden(formula: Formula, values: list[Any], rate: float, before: Any, *up: Any) -> Applied:
    if up:
        formula, values = formula.gated(), [*values, *up]
    if rate:
        formula, values = dropped(formula), [*values, rate, *draw_seeds(next(tensors_of(before)))]
    return Applied(formula, (before, *values))


def _projection(layer: Any, input: Tensor) -> Projection | None:
    if not sparse.is_plain_linear(layer):
        return None
    return projection_of(input, layer.weight, layer.bias)


def _by_operator(layer: Any, input: Tensor) -> Tensor:
    if type(layer) is nn.Linear and operator.gains(input, layer.weight, layer.bias):
        return operator.linear(input, layer.weight, layer.bias)
    return layer(input)


def _projected(layer: nn.Module, input: Tensor) -> Tensor:
    projection = _projection(layer, input)
    return layer(input) if projection is None else evaluate(projection)
