"""Predicting which modules will get kernels, without running the model."""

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
from nonlin.models.sandbox import forbid_side_effects, is_small, sandbox_copy, takes_one_argument
from nonlin.models.source import may_drop, names_in_forward
from nonlin.models.subgraph import largest_subgraph
from nonlin.models.thresholds import Category

# torch saves the input of each of these, as a kernel does.
_FUNCTIONS_WITH_KERNELS = (
    "gelu",
    "silu",
    "mish",
    "elu",
    "selu",
    "softplus",
    "layer_norm",
    "rms_norm",
)


@dataclass(frozen=True)
class Finding:
    """What a module computes, and why it gets a kernel or, if `category` is None, does not."""

    path: str
    formula: str | None
    reason: str
    category: Category | None

    @property
    def min_elements(self) -> int | None:
        return None if self.category is None else self.category.min_elements


# A finding without its path.
type _Fields = tuple[str | None, str, Category | None]

BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm


def survey(model: nn.Module, dropout: bool) -> Iterator[Finding]:
    inside: set[nn.Module] = set()
    for path, module in model.named_modules():
        if module not in inside:
            if (found := _as_formula(module)) is not None:
                inside.update(module.modules())
            for each in [found] if found else _from_source(module, dropout):
                yield Finding(path, *each)


def _from_source(module: nn.Module, dropout: bool) -> Iterator[_Fields]:
    if isinstance(module, BatchNorm | nn.GroupNorm):
        reason = "in training it is fused with its activation, whose output is recomputed"
        yield "norm", reason, Category.CHANNEL_NORM
    if isinstance(module, nn.InstanceNorm1d | nn.InstanceNorm2d | nn.InstanceNorm3d):
        yield None, "InstanceNorm has no kernel", None
    if isinstance(module, torch.jit.ScriptModule):
        yield None, "calls inside TorchScript cannot be intercepted", None
        return
    attributes = {
        getattr(each, "__name__", None) for each in vars(module).values() if callable(each)
    }
    cls: type = type(module)
    names = names_in_forward(cls)
    for name in _FUNCTIONS_WITH_KERNELS:
        if name in attributes or name in names:
            yield name, "its forward calls this function", Category.FORMULA
    if may_drop(module):
        reason = REASON if dropout else "left alone, because dropout=False"
        yield "dropout", reason, Category.DROPOUT if dropout else None


def _as_formula(module: nn.Module) -> _Fields | None:
    """Call a copy of a small module under a mode, and read the formula from the deferred calls."""
    if isinstance(module, nn.Sequential) or not takes_one_argument(module) or not is_small(module):
        return None
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            copy = sandbox_copy(module).eval()
            with forbid_side_effects(copy):
                return next(filter(None, (_deferred_by(copy, x) for x in _examples(copy))), None)
    except Exception:  # The user's code ran on a guessed input, and may raise anything.
        return None


def _examples(module: nn.Module) -> Iterator[Tensor]:
    shape = getattr(module, "normalized_shape", None)
    widths = [each.numel() for each in module.parameters()]
    width = max([shape[-1] if isinstance(shape, tuple) else 2, *widths])
    for trailing in range(3 if widths else 1):
        ones = torch.ones(thresholds.DEFERRED // width + 2, width, *[1] * trailing, device="cpu")
        yield ones.float().requires_grad_().clone()


def _deferred_by(module: nn.Module, x: Tensor) -> _Fields | None:
    with Scope(None, FusionMode(dropout=False)):
        given: Any = x * 1  # A deferred input, so that in-place calls on it are deferred too.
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
        start.finish(x)  # So that the formula starts after the multiplication.
    graph = largest_subgraph(root)
    if graph is None or graph.leaves[0] is not start or graph.pattern.input_count > 1:
        return None
    name = name_with_values(graph.pattern.formula, [*graph.leaves, *graph.numbers])
    if graph.pattern.is_cheap:
        return name, "on its own it is memory-bound, and torch is as fast", None
    if graph.pattern.saves_more_than_torch:
        reason = f"{graph.pattern.reason}, in inference only: in training torch saves less"
        return name, reason, Category.FORMULA
    return name, graph.pattern.reason, Category.FORMULA
