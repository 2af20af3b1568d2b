"""Changing one module's forward, and nothing else about it, by giving it a generated subclass.

An instance-level `forward` would not survive a copy, and a wrapper would change state-dict keys.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol

from torch import nn

_ORIGINAL = "_nonlin_original_class"


class Patch(Protocol):
    """A recipe for a forward. It is hashable and picklable, and holds no module or tensor."""

    def __hash__(self) -> int: ...

    def forward_for(self, original: type[nn.Module]) -> Callable[..., Any]:
        """The function that takes the place of `original.forward`."""


def original_class(module: nn.Module) -> type[nn.Module]:
    """The class that the module had before it was patched."""
    return vars(type(module)).get(_ORIGINAL, type(module))


def remove(module: nn.Module) -> nn.Module:
    """Give the module its own class back."""
    if type(module) is not original_class(module):
        set_class(module, original_class(module))
    return module


def set_class(module: nn.Module, new_class: type[nn.Module]) -> None:
    # A module's own __setattr__ may forbid or redirect assignments.
    object.__setattr__(module, "__class__", new_class)


@functools.cache
def patched_class(original: type[nn.Module], patch: Patch) -> type[nn.Module]:
    """A subclass of `original`, under the same name, with the patch's forward."""

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return blank_instance, (original, patch), self.__getstate__()

    members = {
        _ORIGINAL: original,
        "forward": functools.wraps(original.forward)(patch.forward_for(original)),
        "__reduce_ex__": reduce,
        # TorchScript compiles a forward from its source, so it needs the original.
        "__prepare_scriptable__": remove,
        # torch.fx tells its leaves by the name of their module.
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "__doc__": original.__doc__,
    }
    return type(original.__name__, (original,), members)


def blank_instance(original: type[nn.Module], patch: Patch) -> nn.Module:
    """Where copying and unpickling start from. Saved models refer to this function by name."""
    return object.__new__(patched_class(original, patch))
