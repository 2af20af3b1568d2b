"""The places in a model that were swapped. Copies and pickles keep this record."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from nonlin.activations.activation import Activation
from nonlin.activations.module import ActivationModule
from nonlin.models.redirection import Redirection, redirect, redirections_of

_SWAPPED = "_nonlin_swapped"


@dataclass(frozen=True)
class Place:
    """The path of an attribute that holds `new`, or of a module whose calls `new` redirects."""

    path: str
    new: nn.Module | Activation | Redirection

    def apply(self, model: nn.Module) -> None:
        if isinstance(self.new, Redirection):
            redirect(model.get_submodule(self.path), self.new)
        else:
            parent, _, name = self.path.rpartition(".")
            replace(model.get_submodule(parent), name, self.new)


def replace(module: nn.Module, name: str, new: Any) -> None:
    setattr(module, name, new)
    vars(module)[_SWAPPED] = vars(module).get(_SWAPPED, frozenset()) | {name}


def swapped_places(module: nn.Module, path: str = "") -> Iterator[Place]:
    """The swapped places, with paths that leave out `torch.compile`'s wrappers."""
    yield from (Place(path, each) for each in redirections_of(module))
    marked = vars(module).get(_SWAPPED, ())
    attributes: dict[str, Any] = vars(module) | module._modules
    for name, held in attributes.items():
        inner = path if name == "_orig_mod" else f"{path}.{name}".removeprefix(".")
        # Older pickles have no record, so nonlin's own activations count as swapped.
        if name in marked or isinstance(held, Activation | ActivationModule):
            yield Place(inner, held)
        elif name in module._modules and held is not None:
            yield from swapped_places(held, inner)


def disable_fast_paths(model: nn.Module, changed: list[str]) -> None:
    """Turn off torch's fused encoder layer, which reads a flag and never calls the activation."""
    owners = {model.get_submodule(path.rpartition(".")[0]) for path in changed}
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer) and module in owners:
            module.activation_relu_or_gelu = 0
        if isinstance(module, nn.TransformerEncoder) and not owners.isdisjoint(module.layers):
            module.use_nested_tensor = False
