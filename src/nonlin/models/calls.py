"""Activations and dropout that a module calls as functions, caught while its forward runs."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from nonlin.formula import Capture, capture
from nonlin.models import frames, thresholds
from nonlin.models.attention import attempt_attention
from nonlin.models.fused_dropout import attempt_dropout, is_dropout
from nonlin.models.gate import Pending
from nonlin.models.patch import original_class
from nonlin.models.settings import words_in_forward
from nonlin.models.tally import noted
from nonlin.ops import pointwise, uses_kernel

# torch saves the input of each of these, as the kernel does, and autocast leaves them alone.
_GAINING = (functional.gelu, functional.silu, functional.mish, functional.elu, functional.selu)
# These gain only as gates.
ACTIVATIONS = (*_GAINING, functional.relu, torch.relu, torch.sigmoid, torch.tanh)


def functions_called(module: nn.Module, dropout: bool) -> list[str]:
    """What the module's code seems to call. This only decides where watching is worth its cost."""
    words = set(words_in_forward(original_class(module)))
    held = [value for value in vars(module).values() if callable(value)]
    found = [
        function.__name__
        for function in _GAINING
        if any(function is each for each in held)
        or (function.__name__ in words and not hasattr(module, function.__name__))
    ]
    if dropout and _passes_a_rate(module, words):
        found.append("dropout")
    return found


def _passes_a_rate(module: nn.Module, words: set[str]) -> bool:
    rates = [value for name, value in vars(module).items() if "drop" in name or name == "p"]
    if "p" in words:
        rates += [child.p for child in module.children() if is_dropout(original_class(child))]
    has_rate = any(isinstance(rate, float) and 0 < rate < 1 for rate in rates)
    return has_rate and not words.isdisjoint({"dropout", "scaled_dot_product_attention"})


class Watch(TorchFunctionMode):
    """Sends to kernels the calls that the marked frame makes. `gate` is one to leave pending."""

    def __init__(self, mark: int, dropout: bool, gate: object) -> None:
        super().__init__()
        self.mark, self.dropout, self.gate = mark, dropout, gate

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_wanted = not is_compiling() and func in _WATCHED
        if is_wanted and frames.is_beneath(self.mark, frames.CHECKPOINTS_AND_CHILDREN):
            result = self._attempt(func, args, kwargs)
            if result is not None:
                return result
        return func(*args, **kwargs)

    def _attempt(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if func is functional.scaled_dot_product_attention:
            return attempt_attention(*args, **kwargs) if self.dropout else None
        if len(args) != 1 or type(x := args[0]) is not Tensor or not uses_kernel(x):
            return None
        if func is functional.dropout:
            is_wanted = self.dropout and x.numel() >= thresholds.DROPOUT
            return attempt_dropout(x, **kwargs) if is_wanted else None
        if kwargs.get("inplace") or not all(type(v) in (bool, float, str) for v in kwargs.values()):
            return None
        formula = _captured(func, *kwargs.items()).formula
        if func is self.gate:
            return Pending(formula, (x,), lambda: func(x, **kwargs))
        if func in _GAINING and x.numel() >= thresholds.ONE_PASS:
            return noted(pointwise(formula, x))
        return None


_WATCHED = frozenset({*ACTIVATIONS, functional.dropout, functional.scaled_dot_product_attention})


@functools.lru_cache(maxsize=64)
def _captured(function: Callable[..., Any], *keywords: tuple[str, Any]) -> Capture:
    return capture(functools.partial(function, **dict(keywords)))
