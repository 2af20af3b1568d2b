"""Changing one module's forward, and nothing else about it, by giving it a generated subclass.

An instance-level `forward` would not survive a copy, and a wrapper would change state-dict keys.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.utils.parametrize import is_parametrized

_ORIGINAL = "_nonlin_original_class"


class Patch(Protocol):
    """A recipe for a forward. It is hashable and picklable, and holds no module or tensor."""

    def __hash__(self) -> int: ...

    @property
    def min_elements(self) -> int:
        """The size of input below which it runs the original code."""

    def forward_for(self, original: type[nn.Module]) -> Callable[..., Any]:
        """The function that takes the place of `original.forward`."""


def original_class(module: nn.Module) -> Any:
    """The class that the module would have, had it never been patched."""
    cls: type = type(module)
    return _unpatched(cls) if hasattr(cls, _ORIGINAL) else cls


@functools.cache
def _unpatched(cls: type) -> type:
    if not hasattr(cls, _ORIGINAL):
        return cls
    if _ORIGINAL in vars(cls):
        return vars(cls)[_ORIGINAL]
    # FSDP and parametrize generate a subclass of whatever they find, which may be a patched class.
    return type(cls.__name__, tuple(map(_unpatched, cls.__bases__)), dict(vars(cls)))


def obstacle(module: nn.Module) -> str | None:
    """Why the module cannot be patched, if it cannot."""
    cls = original_class(module)
    if "forward" in vars(module):
        return "it has a forward of its own, which hides its class's"
    if is_parametrized(module):
        return "it is parametrized, which has replaced its class already"
    if cls.__reduce__ is not object.__reduce__ or cls.__reduce_ex__ is not object.__reduce_ex__:
        return "it has its own way of being copied"
    return None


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

    forward = patch.forward_for(original)
    # torch.compile limits the number of graphs for each code object, so classes do not share one.
    forward.__code__ = forward.__code__.replace()
    members = {
        _ORIGINAL: original,
        "forward": functools.wraps(original.forward)(forward),
        "__reduce_ex__": reduce,
        # TorchScript compiles a forward from its source, so it needs the original.
        "__prepare_scriptable__": remove,
        # torch.fx tells its leaves by the name of their module.
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "__doc__": original.__doc__,
    }
    return type(original.__name__, (original,), members)


def blank_instance(original: type, patch: Patch) -> nn.Module:
    """Where copying and unpickling start from. Saved models refer to this function by name."""
    return object.__new__(patched_class(original, patch))


def leaf_forward(
    original: type[nn.Module], min_elements: int, attempt: Callable[[Any, Tensor], Any]
) -> Callable[..., Any]:
    """A forward that offers one large tensor to `attempt`, and runs the original on None."""
    count_elements = torch.numel  # Unlike the method, this one is invisible to jit.trace.

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs:
            return original.forward(self, *args, **kwargs)
        x = args[0]
        if type(x) is Tensor and not is_compiling() and count_elements(x) >= min_elements:
            result = attempt(self, x)
            if result is not None:
                return result
        return original.forward(self, x)

    return forward
