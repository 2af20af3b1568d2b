"""A transformer's feed-forward block that saves only its input and pre-activations."""

from contextlib import nullcontext
from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nonlin.activations.activation import Activation
from nonlin.activations.catalogue.rectifiers import relu, relu2
from nonlin.activations.module import ActivationModule
from nonlin.activations.registry import get
from nonlin.formula import Formula
from nonlin.formula.inactive import inactive_range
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
from nonlin.ops.recompute import mark_modified, recomputing

_RELU, _RELU2 = relu.formula, relu2.formula
# Below this many hidden values, a kernel and recomputation cost more than two torch operations.
_FEW_VALUES = 2**17
# Below this many input values, inference just calls the modules.
_FEW_INPUTS = 2**13


class FeedForward(nn.Module):
    """down(dropout(activation(up(x)))) or, gated, down(dropout(activation(gate(x)) · up(x))).

    The activation, the gate and dropout are fused into one kernel, whose output is recomputed in
    backward. `gate`, `up` and `down` are ordinary `torch.nn.Linear` layers. On the CPU, if a
    ReLU-like activation leaves few units active, the matrix products skip the inactive ones.

    Args:
        features: The width of the input and the output.
        hidden: The hidden width. By default 4 · features or, gated, 2/3 of that rounded up to a
            multiple of 8, for about the same number of parameters.
        activation: A name, a formula's text, an activation, or a module.
        chunk: Process this many tokens at a time and save only the input. Backward then
            recomputes the `gate` and `up` projections.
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
        if transforms_are_active():  # torch.func does not support checkpointing.
            results = [self._block(piece) for piece in pieces]
        else:
            results = [checkpoint(self._block, piece, use_reentrant=False) for piece in pieces]
        return torch.cat(results).view(*input.shape[:-1], results[0].shape[-1])

    def _block(self, input: Tensor) -> Tensor:
        # Module attribute lookups would take 5% of the time for one token.
        layers: Any = self._modules
        gate, up, down = layers.get("gate"), layers["up"], layers["down"]
        first = up if gate is None else gate
        if _is_decoding(input) and "activation" in layers and "dropout" in layers:
            hidden = layers["activation"](first(input))
            return down(layers["dropout"](hidden if gate is None else hidden * up(input)))
        if uses_operator(input) and not self._children_have_hooks():
            return self._compiled(input)
        if is_worth_projecting(input):
            projection = _projection(first, input)
            if projection is not None and (output := self._fused(projection)) is not None:
                return output
            first, up, down = (partial(_linear, layer) for layer in (first, up, down))
        pre_activation = first(input)
        bound = _fusable(layers, pre_activation)
        if bound is not None:
            if (output := self._sparse(input, pre_activation, *bound)) is not None:
                return output
            if _prefers_torch_relu(*bound, pre_activation, gate is not None):
                hidden = (
                    torch.relu(pre_activation)
                    if bound[0] is _RELU
                    else torch.relu(pre_activation) ** 2
                )
                return down(hidden if gate is None else hidden * up(input))
        factors = [pre_activation] if gate is None else [pre_activation, up(input)]
        if not uses_kernel(*factors):
            return down(self._unfused_hidden(*factors))
        # A hook could edit the hidden values through `.data`, which a recomputation would miss.
        recomputes = needs_grad(factors) and not self._children_have_hooks()
        with recomputing(next_sequence_nr()) if recomputes else nullcontext():
            if bound is None:
                return down(self._unfused_hidden(*factors))
            formula, values = _fused_hidden(*bound, *factors)
            return down(pointwise(formula, *values))

    def _compiled(self, input: Tensor) -> Tensor:
        """The pointwise work is left to the compiler, which is told to recompute it."""
        layers = [self.up] if self.gate is None else [self.gate, self.up]
        factors = [_linear(layer, input) for layer in layers]
        if _is_formula(self.activation) and _dropout_rate(self.dropout) == 0:
            hidden = checkpoint(self._unfused_hidden, *factors, use_reentrant=False)
        else:
            hidden = self._unfused_hidden(*factors)
        return _linear(self.down, hidden)

    def _children_have_hooks(self) -> bool:
        return any(has_hooks(each) for each in self.children())

    def _fused(self, first: Projection) -> Tensor | None:
        """The whole block as one fused operation, or None if one of its modules must be called."""
        input: Any = first.input
        down, shape = self.down, first.shape
        up = [] if self.gate is None else [_projection(self.up, input)]
        if None in up or any(each and each.shape != shape for each in up):
            return None
        if not sparse.is_plain_linear(down) or not can_project(shape, down.weight, down.bias):
            return None
        bound = _fusable(self._modules, input.new_empty(()).expand(shape))
        if bound is None or not fits_epilogue(*bound[:2], shape):
            return None
        pre_activation: Any = first
        if inactive_range(*bound[:2]) is not None:
            pre_activation = evaluate(first)
            if (output := self._sparse(input, pre_activation, *bound)) is not None:
                return output
        return evaluate(
            Projection(_fused_hidden(*bound, pre_activation, *up), down.weight, down.bias)
        )

    def _sparse(
        self,
        input: Tensor,
        pre_activation: Tensor,
        formula: Formula,
        values: list[Any],
        rate: float,
    ) -> Tensor | None:
        """The output from the active units alone, or None if that is unsupported or slower."""
        silent = inactive_range(formula, values) if sparse.is_large(pre_activation, input) else None
        if silent is None or not sparse.seems_sparse(pre_activation, input.shape[-1], silent):
            return None
        layers = [self.up, self.down] if self.gate is None else [self.gate, self.up, self.down]
        if not all(map(sparse.is_plain_linear, layers)):
            return None
        first, *up, down = (sparse.Weights(layer.weight, layer.bias) for layer in layers)
        hidden = sparse.activated(formula, values, silent, pre_activation, input, first)
        if hidden and up:
            hidden = hidden.times(input, *up)
        hidden = hidden and hidden.dropped(rate)
        return None if hidden is None else hidden.projected(down)

    def _unfused_hidden(self, pre_activation: Tensor, up: Tensor | None = None) -> Tensor:
        hidden = self.activation(pre_activation)
        if uses_kernel(hidden):
            mark_modified([hidden])
        return self.dropout(hidden if up is None else hidden * up)

    def extra_repr(self) -> str:
        return "" if self.chunk is None else f"chunk={self.chunk}"


def _is_decoding(input: Tensor) -> bool:
    """A few tokens without gradients are not worth fusing. In 16 bits they would round twice."""
    if torch.is_grad_enabled() or is_traced() or type(input) is not Tensor:
        return False
    is_float32 = input.dtype is torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_float32 and input.is_cpu and input.numel() < _FEW_INPUTS


def _fusable(layers: Any, pre_activation: Tensor) -> tuple[Formula, list[Any], float] | None:
    """The activation's formula and values and the dropout rate, or None if they cannot be fused."""
    activation, dropout = layers.get("activation"), layers.get("dropout")
    if activation is None or (rate := _dropout_rate(dropout)) is None or not uses_kernel():
        return None
    if (
        type(pre_activation) is not Tensor
        or dropout.p == 1
        or has_hooks(activation)
        or has_hooks(dropout)
    ):
        return None
    kind = type(activation)
    function = activation.activation if kind is ActivationModule else None
    if function is relu or function is relu2 or kind in (nn.ReLU, ReLU):
        return _RELU2 if function is relu2 else _RELU, [], rate
    can_fuse = _is_formula(activation) and uses_kernel(pre_activation)
    bound = activation.bound(pre_activation) if can_fuse else None
    return None if bound is None else (bound[0], bound[1], rate)


def _is_formula(activation: nn.Module) -> bool:
    """False for other modules, and for a subclass of `ActivationModule` that overrides forward."""
    return type(activation).forward is ActivationModule.forward


def _dropout_rate(dropout: nn.Module) -> float | None:
    """The rate in effect, or None if the module has been replaced by one of another class."""
    if type(dropout) is not Dropout:
        return None
    return float(dropout.p) if dropout.training else 0.0


def _prefers_torch_relu(
    formula: Formula, values: list[Any], rate: float, pre_activation: Tensor, gated: bool
) -> bool:
    """torch's ReLU alone is as fast as a kernel at any size, and saves no more for backward."""
    if rate or values or (formula is not _RELU and formula is not _RELU2):
        return False
    return (formula is _RELU and not gated) or pre_activation.numel() < _FEW_VALUES


def _fused_hidden(
    formula: Formula, values: list[Any], rate: float, pre_activation: Any, *up: Any
) -> Applied:
    if up:
        formula, values = formula.gated(), [*values, *up]
    if rate:
        formula, values = (
            dropped(formula),
            [*values, rate, *draw_seeds(next(tensors_of(pre_activation)))],
        )
    return Applied(formula, (pre_activation, *values))


def _projection(layer: Any, input: Tensor) -> Projection | None:
    if not sparse.is_plain_linear(layer):
        return None
    return projection_of(input, layer.weight, layer.bias)


def _linear(layer: Any, input: Tensor) -> Tensor:
    """`layer(input)`, with nonlin's matrix product where that is faster."""
    if not sparse.is_plain_linear(layer):
        return layer(input)
    weight, bias = layer.weight, layer.bias
    if operator.is_faster(input, weight, bias):
        return operator.linear(input, weight, bias)
    projection = projection_of(input, weight, bias)
    return layer(input) if projection is None else evaluate(projection)
