"""The forward of an accelerated block: its own code, with a few things arranged around it."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.utils._pytree import tree_leaves

from nonlin.models import frames, gate, tally
from nonlin.models.calls import Watch
from nonlin.models.settings import Settings
from nonlin.models.sparse import Skipping
from nonlin.ops import uses_kernel
from nonlin.ops.guard import is_watched
from nonlin.ops.recompute import release


@dataclass(frozen=True)
class Block:
    """A patch for a module with children. Its parts are independent of each other."""

    min_elements: int
    # Whether the kernel results that it saved for backward are given up, and recomputed there.
    recomputes: bool = False
    # The child's name or the function that is fused with its product, while `settings` hold.
    gate: str | Callable[..., Tensor] | None = None
    settings: Settings | None = None
    # The activations, and "dropout", that it calls as functions.
    functions: tuple[str, ...] = ()
    # How its projections skip the silent units.
    skipping: Skipping | None = None

    def forward_for(self, original: type[nn.Module]) -> Callable[..., Any]:
        recomputes, min_elements = self.recomputes, self.min_elements
        run = self._run if self.gate or self.functions or self.skipping else None

        def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original.forward(self, *args, **kwargs)
            before = tally.count
            x = run and (args[0] if args else next(iter(kwargs.values()), None))
            if run and type(x) is Tensor and torch.numel(x) >= min_elements and uses_kernel():
                output = run(original.forward, self, x, args, kwargs)
            else:
                output = original.forward(self, *args, **kwargs)
            if recomputes and tally.count != before and torch.is_grad_enabled():
                release(_recorded(output), _recorded((args, kwargs)))
            return output

        return forward

    def _run(
        self, forward: Callable[..., Any], module: nn.Module, x: Tensor, args: Any, kwargs: Any
    ) -> Any:
        activation = self._open_gate(module)
        # Any watch turns off the fused inference paths of torch's own attention layers.
        is_training = module.training or (x.requires_grad and torch.is_grad_enabled())
        watches = (self.functions and is_training) or callable(self.gate)
        dropout = "dropout" in self.functions
        if self.skipping is not None and x.is_cpu:
            forward = partial(self.skipping.run, forward)
        token = gate.OPEN.set((activation, frames.here()))
        try:
            with Watch(frames.here(), dropout, activation) if watches else nullcontext():
                return forward(module, *args, **kwargs)
        finally:
            gate.OPEN.reset(token)

    def _open_gate(self, module: nn.Module) -> object:
        if self.settings is None or not self.settings.hold_for(module):
            return None
        if not isinstance(self.gate, str):
            return self.gate
        # A hook on the activation has to see its real output.
        child = module._modules.get(self.gate)
        return None if child is None or is_watched(child) else child


def _recorded(values: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.requires_grad]
