"""What a model's modules compute, as far as that shows without running the model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nonlin.models import thresholds
from nonlin.models.deferred import Deferred
from nonlin.models.entry import Scope
from nonlin.models.mode import FusionMode
from nonlin.models.naming import name_with_values
from nonlin.models.rules.dropout import REASON
from nonlin.models.sandbox import copy_for_trial, is_small, takes_one_argument, without_consequences
from nonlin.models.source import may_drop, words_in_forward
from nonlin.models.subgraph import largest_subgraph

# torch saves the input of each of these, as a kernel does.
_CALLED = ("gelu", "silu", "mish", "elu", "selu", "softplus", "layer_norm", "rms_norm")


@dataclass(frozen=True)
class Finding:
    """A module computes `formula`. It gains from a kernel, or not, for `reason`."""

    path: str
    formula: str | None
    reason: str
    gains: bool


def survey(model: nn.Module, dropout: bool) -> Iterator[Finding]:
    inside: set[nn.Module] = set()
    for path, module in model.named_modules():
        if module not in inside:
            if (found := _as_formula(module)) is not None:
                inside.update(module.modules())
            for each in [found] if found else _from_source(module, dropout):
                yield Finding(path, *each)


def _from_source(module: nn.Module, dropout: bool) -> Iterator[tuple[str | None, str, bool]]:
    if isinstance(module, nn.modules.batchnorm._BatchNorm | nn.GroupNorm):
        yield "norm", "in training it joins its activation, whose output is recomputed", True
    if isinstance(module, nn.modules.instancenorm._InstanceNorm):
        yield None, "InstanceNorm has no kernel", False
    if isinstance(module, torch.jit.ScriptModule):
        yield None, "the calls of TorchScript cannot be followed", False
        return
    held = {getattr(each, "__name__", None) for each in vars(module).values() if callable(each)}
    cls: type = type(module)
    words = words_in_forward(cls)
    for name in _CALLED:
        if name in held or name in words:
            yield name, "it is called as a function", True
    if may_drop(module):
        yield "dropout", REASON if dropout else "it was to be left alone", dropout


def _as_formula(module: nn.Module) -> tuple[str, str, bool] | None:
    """A copy of a small module is called under the mode, and what it defers is never computed."""
    if isinstance(module, nn.Sequential) or not takes_one_argument(module) or not is_small(module):
        return None
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            copy = copy_for_trial(module).eval()
            with without_consequences(copy):
                return next(filter(None, (_deferred_by(copy, x) for x in _examples(copy))), None)
    except Exception:  # Someone else's code ran on a guessed input: it may raise anything.
        return None


def _examples(module: nn.Module) -> Iterator[Tensor]:
    shape = getattr(module, "normalized_shape", None)
    widths = [each.numel() for each in module.parameters()]
    width = max([shape[-1] if isinstance(shape, tuple) else 2, *widths])
    for trailing in range(3 if widths else 1):
        ones = torch.ones(thresholds.DEFERRED // width + 2, width, *[1] * trailing, device="cpu")
        yield ones.float().requires_grad_().clone()


def _deferred_by(module: nn.Module, x: Tensor) -> tuple[str, str, bool] | None:
    with Scope(None, FusionMode(dropout=False)):
        given: Any = x * 1  # Deferred itself, so that an operation in place is too.
        start: Any = given.nonlin_expr
        try:
            output = module.forward(given)
        except (RuntimeError, ValueError, IndexError, AssertionError):
            return None
        del given
        if type(output) is not Deferred or output.nonlin_expr is start:
            return None
        root = output.nonlin_expr
        del output
        start.finish(x)  # Which the formula starts from.
    graph = largest_subgraph(root)
    if graph is None or graph.leaves[0] is not start or graph.pattern.inputs > 1:
        return None
    name = name_with_values(graph.pattern.formula, [*graph.leaves, *graph.numbers])
    if graph.pattern.is_cheap:
        return name, "alone, torch runs it as fast as memory allows", False
    if graph.pattern.holds_more:
        return name, f"{graph.pattern.gain}, in inference: in training torch saves less", True
    return name, graph.pattern.gain, True
