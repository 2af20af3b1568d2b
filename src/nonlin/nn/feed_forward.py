"""A transformer's feed-forward block that keeps only its input and pre-activations."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nonlin.activations.activation import Activation
from nonlin.activations.module import ActivationModule
from nonlin.activations.registry import get
from nonlin.nn.random import Dropout
from nonlin.ops import pointwise, uses_kernel
from nonlin.ops.guard import is_watched
from nonlin.ops.noise import draw_seeds, dropped
from nonlin.ops.recompute import release


class FeedForward(nn.Module):
    """down(dropout(activation(up(x)))) or, gated, down(dropout(activation(gate(x)) · up(x))).

    The activation, the gate and dropout are one pass, whose result is not held for backward but
    computed again there. `gate`, `up` and `down` are ordinary `torch.nn.Linear` layers.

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
                isinstance(size, int) and size > 0
            ):
                raise ValueError(f"{name} must be a positive integer, but got {size!r}.")
        hidden = hidden or (8 * -(-features // 3) if gated else 4 * features)
        self.gate = nn.Linear(features, hidden, bias, device, dtype) if gated else None
        self.up = nn.Linear(features, hidden, bias, device, dtype)
        is_module = isinstance(activation, nn.Module)
        self.activation: nn.Module = activation if is_module else get(activation).module()  # type: ignore[arg-type, assignment]
        self.dropout = Dropout(dropout)
        self.down = nn.Linear(hidden, features, bias, device, dtype)
        self.chunk = chunk

    def forward(self, input: Tensor) -> Tensor:
        if self.chunk is None:
            return self._block(input)
        pieces = input.reshape(-1, input.shape[-1]).split(self.chunk)
        results = [checkpoint(self._block, piece, use_reentrant=False) for piece in pieces]
        return torch.cat(results).view(*input.shape[:-1], results[0].shape[-1])

    def _block(self, input: Tensor) -> Tensor:
        factors = [self.up(input)] if self.gate is None else [self.gate(input), self.up(input)]
        if not uses_kernel(*factors):
            return self.down(self._step_by_step(*factors))
        output = self.down(self._hidden(*factors))
        if output.requires_grad:
            release(output, factors)
        return output

    def _hidden(self, before: Tensor, *up: Tensor) -> Tensor:
        activation, dropout = self.activation, self.dropout
        bound = activation.bound(before) if isinstance(activation, ActivationModule) else None
        if bound is None or type(dropout) is not Dropout or dropout.p == 1:
            return self._step_by_step(before, *up)
        if is_watched(activation) or is_watched(dropout):
            return self._step_by_step(before, *up)
        formula, values = bound
        if up:
            formula, values = formula.gated(), [*values, *up]
        if dropout.training and dropout.p:
            formula, values = dropped(formula), [*values, float(dropout.p), *draw_seeds(before)]
        return pointwise(formula, before, *values)

    def _step_by_step(self, before: Tensor, up: Tensor | None = None) -> Tensor:
        hidden = self.activation(before)
        return self.dropout(hidden if up is None else hidden * up)

    def extra_repr(self) -> str:
        return "" if self.chunk is None else f"chunk={self.chunk}"
