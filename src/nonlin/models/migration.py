"""Loading models that nonlin 0.1 pickled, whose `accelerate` gave each changed module a subclass.

Such a pickle builds each of those modules with `nonlin.models.patch.blank_instance`, from the
original class and a description of the change. Only whether dropout was included still matters.
"""

import sys
from types import ModuleType
from typing import Any

from torch import nn

from nonlin.models import entry

_DESCRIPTIONS = {
    "block": ["Block"],
    "feed_forward": ["FeedForward"],
    "fused": ["FusedActivation"],
    "fused_dropout": ["FusedDropout"],
    "fused_norm": ["FusedNorm"],
    "settings": ["Settings"],
    "sparse": ["Skipping", "SkippingActivation"],
}


def _blank_instance(cls: type[nn.Module], change: Any) -> nn.Module:
    module = object.__new__(cls)
    drops = type(change).__name__ == "FusedDropout" or "dropout" in getattr(change, "functions", ())
    entry.install(module, drops)
    return module


def register() -> None:
    """Add the old modules to `sys.modules`. pickle imports this package before it seeks them."""
    contents: dict[str, Any] = {
        name: {each: type(each, (), {}) for each in v} for name, v in _DESCRIPTIONS.items()
    }
    for name, members in {**contents, "patch": {"blank_instance": _blank_instance}}.items():
        module = sys.modules[f"{__package__}.{name}"] = ModuleType(f"{__package__}.{name}")
        vars(module).update(members)
