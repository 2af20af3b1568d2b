"""Skipping the silent units of someone else's feed-forward block, while its own forward runs.

The block's projections are noted as they happen. If the activation finds its input sparse, it
answers with a stand-in (`deferred.py`), which the last projection turns into a tensor again.
"""

import contextlib
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from nonlin.formula import Formula, FormulaError, capture
from nonlin.formula.silence import silent_range
from nonlin.models import frames
from nonlin.models.deferred import Projection, Sparse
from nonlin.models.feed_forward import FeedForward
from nonlin.models.gate import Pending
from nonlin.models.patch import Patch
from nonlin.ops import sparse
from nonlin.ops.guard import is_watched, version

_RUNNING: ContextVar["_Run | None"] = ContextVar("nonlin sparse block", default=None)


def formula_of(activation: Callable[..., Tensor]) -> Formula | None:
    """What the function computes now, if that is a formula of its argument alone."""
    with contextlib.suppress(FormulaError, TypeError, AttributeError):
        captured = capture(activation, like=torch.ones(2, 1, dtype=torch.float32, device="cpu"))
        return None if captured.tensors else captured.formula
    return None


@dataclass(frozen=True)
class Skipping:
    """The part of a block's patch that skips. `drops` says if its dropout has nonlin's stream."""

    block: FeedForward
    formula: Formula
    drops: bool

    def run(
        self, forward: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        if not self._applies_to(module):
            return forward(module, *args, **kwargs)
        run = _Run(self, module, frames.here())
        token = _RUNNING.set(run)
        try:
            with run:
                output = forward(module, *args, **kwargs)
        finally:
            _RUNNING.reset(token)
        return output.computed() if isinstance(output, Pending) else output

    def _applies_to(self, module: nn.Module) -> bool:
        block, children = self.block, module._modules
        if not has_plain_projections(module, block):
            return False
        if isinstance(block.dropout, str):
            dropout: Any = children.get(block.dropout)
            is_dropping = getattr(dropout, "p", 1) and getattr(dropout, "training", True)
        else:
            is_dropping = block.dropout is not None and module.training
        # A hook on any child has to see real tensors.
        is_seen = any(is_watched(child) for child in children.values() if child is not None)
        return not is_seen and (self.drops or not is_dropping)


def has_plain_projections(module: nn.Module, block: FeedForward) -> bool:
    names = [block.up, block.down] if block.gate is None else [block.gate, block.up, block.down]
    layers = [module._modules.get(name or "") for name in names]
    return block.gate != block.up and all(map(sparse.is_plain_linear, layers))


class _Run(TorchFunctionMode):
    """One call of a block."""

    def __init__(self, skipping: Skipping, module: nn.Module, mark: int) -> None:
        super().__init__()
        self.skipping, self.mark, block = skipping, mark, skipping.block
        is_child = isinstance(block.activation, str)
        self.activation = module._modules.get(block.activation) if is_child else block.activation  # type: ignore[arg-type]
        self.up = block.gate and module._modules[block.up].weight  # type: ignore[union-attr]
        self.is_sparse = False
        # Each projection's result, its version if it has a history, its input and its weights.
        self.projections: list[tuple[Tensor, int | None, Tensor, sparse.Weights]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not is_compiling() and args and isinstance(args[0], Tensor):
            if func is functional.linear and not kwargs:
                return self._project(args[0], sparse.Weights(*args[1:]))
            if func is self.activation and len(args) == 1:
                call = partial(func, **kwargs or {})
                return self.activate(args[0], call, call)
        return func(*args, **kwargs or {})

    def _project(self, input: Tensor, weights: sparse.Weights) -> Any:
        if self.is_sparse and weights.weight is self.up and self._is_own_call():
            return Projection(input, weights)
        result = functional.linear(input, *weights)
        self.projections.append((result, _version(result), input, weights))
        return result

    def _is_own_call(self) -> bool:
        return frames.is_beneath(self.mark, frames.CHECKPOINTS)

    def source(self, tensor: object) -> tuple[Tensor, sparse.Weights] | None:
        """The input and the weights, if the tensor is as a projection left it."""
        for result, first_version, input, weights in self.projections:
            if result is tensor and _version(result) == first_version:
                return input, weights
        return None

    def activate(self, x: Tensor, original: Callable[..., Any], dense: Callable[..., Any]) -> Any:
        """`dense(x)`, or a stand-in for it. `original` is the activation without any kernel."""
        hidden = self._hidden(x, original)
        if hidden is None:
            return dense(x)
        self.is_sparse = True
        return Sparse(hidden, partial(original, x), self.source, self.skipping.drops)

    def _hidden(self, x: Tensor, original: Callable[..., Any]) -> sparse.Hidden | None:
        formula, source = self.skipping.formula, self.source(x)
        silent = silent_range(formula)
        if source is None or silent is None or not self._is_own_call():
            return None
        input, _ = source
        if not (sparse.is_large(x, input) and sparse.seems_sparse(x, input.shape[-1], silent)):
            return None
        is_unchanged = formula_of(original) is formula
        return sparse.activated(formula, (), silent, x, *source) if is_unchanged else None


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else version(tensor)


@dataclass(frozen=True)
class SkippingActivation:
    """A patch that lets an activation answer its block with a stand-in, or else acts as `usual`."""

    usual: Patch | None
    min_elements: int

    def forward_for(self, original: type[nn.Module]) -> Callable[..., Any]:
        usual = self.usual and self.usual.forward_for(original)

        def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            dense = usual or original.forward
            run = None if is_compiling() else _RUNNING.get()
            if run is None or run.activation is not self or len(args) != 1 or kwargs:
                return dense(self, *args, **kwargs)
            return run.activate(args[0], partial(original.forward, self), partial(dense, self))

        return forward
