"""The forward of an accelerated dropout module."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from nonlin.activations.random import dropout
from nonlin.models.patch import leaf_forward
from nonlin.models.tally import noted
from nonlin.ops import uses_kernel


def is_dropout(cls: type[nn.Module]) -> bool:
    return cls.forward is nn.Dropout.forward


def attempt_dropout(x: Tensor, p: float, training: bool, inplace: bool) -> Tensor | None:
    """Dropout without a stored mask, or None where torch's has to run."""
    if training and isinstance(p, float) and 0 < p < 1 and uses_kernel(x):
        return noted(dropout(x, p, True, inplace))
    return None


@dataclass(frozen=True)
class FusedDropout:
    """A patch for torch's dropout, whose rate it reads at each call."""

    min_elements: int

    def forward_for(self, original: type[nn.Module]) -> Callable[..., Any]:
        def attempt(module: nn.Dropout, x: Tensor) -> Tensor | None:
            if not module.training:
                return x  # As torch does, but sooner.
            if x.numel() < self.min_elements:
                return None
            return attempt_dropout(x, module.p, True, module.inplace)

        return leaf_forward(original, 0, attempt)
