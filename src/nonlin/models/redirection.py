"""Swapping an activation that a module calls as a function, by giving the module a subclass."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nonlin.activations.activation import Activation
from nonlin.models import frames
from nonlin.models.interception import AMBIGUOUS, Call, Interceptor
from nonlin.models.naming import name_of
from nonlin.models.source import names_in_forward
from nonlin.ops.observing import unobserved_by
from nonlin.workloads.preserving import set_class

_RECIPE = "_nonlin_redirections"


@dataclass(frozen=True)
class Redirection:
    """Calls of any activation named in `old` are replaced by `new`."""

    old: frozenset[str]
    new: Activation

    def covers(self, call: Call) -> bool:
        if call.function in AMBIGUOUS:
            return False
        return call.function in self.old or name_of(call.formula) in self.old


class _Redirecting(Interceptor):
    def __init__(self, redirections: tuple[Redirection, ...], frame_id: int) -> None:
        super().__init__()
        self.redirections, self.frame_id = redirections, frame_id

    def activation(self, call: Call, run: Callable[[], Tensor]) -> Tensor:
        new = None
        is_own_call = frames.is_called_from(self.frame_id, frames.MODULE_CALLS)
        for each in self.redirections if is_own_call else ():
            if each.covers(call) if new is None else identity_of(new) in each.old:
                new = each.new
        if new is None:
            return run()
        if not frames.is_called_from(self.frame_id, frames.CHECKPOINTS):
            raise RuntimeError(
                "A swapped activation is called inside a checkpointed function or an "
                "autograd.Function, whose backward would use the old one. Make it a module."
            )
        with unobserved_by(self._formula):  # So that an accelerated model can defer it.
            if call.up is None:
                return new(call.x, inplace=call.inplace)
            return new.gated(call.x, call.up)


def redirect(module: nn.Module, redirection: Redirection) -> None:
    """Give the module a subclass, with the same name, that applies this redirection too."""
    redirections = (*redirections_of(module), redirection)
    set_class(module, _redirected(original_class(module), redirections))


def original_class(module: nn.Module) -> type:
    return vars(type(module)).get(_RECIPE, (type(module), ()))[0]


def redirections_of(module: nn.Module) -> tuple[Redirection, ...]:
    return vars(type(module)).get(_RECIPE, (None, ()))[1]


def functions_named(module: nn.Module) -> set[str]:
    """The function names in the module's forward, updated for earlier swaps."""
    mentioned = {word.strip("_") for word in names_in_forward(original_class(module))}
    for each in redirections_of(module):
        mentioned = (mentioned - each.old) | {identity_of(each.new)}
    return mentioned


def identity_of(activation: Activation) -> str:
    """The catalogue name of what an activation computes by default, or its formula's text."""
    return name_of(activation.default_formula or activation.formula)


@functools.cache
def _redirected(
    original: type[nn.Module], redirections: tuple[Redirection, ...]
) -> type[nn.Module]:

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # The mode reads the Python stack, which compiled code does not have.
        if torch.compiler.is_compiling():
            return torch.compiler.disable(forward)(self, *args, **kwargs)
        with _Redirecting(redirections, frames.caller_frame_id()).intercepting():
            return original.forward(self, *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return blank_instance, (original, redirections), self.__getstate__()

    def refuse_script(self: nn.Module) -> None:
        raise RuntimeError(f"TorchScript would compile {original.__name__}'s old activation.")

    members = {
        "forward": functools.wraps(original.forward)(forward),
        "__module__": original.__module__,  # transformers recognises its classes by this.
        _RECIPE: (original, redirections),
        "__reduce_ex__": reduce,
        "__prepare_scriptable__": refuse_script,
    }
    return type(original.__name__, (original,), members)


def blank_instance(original: type, redirections: tuple[Redirection, ...]) -> nn.Module:
    """An empty instance for copying and unpickling. Pickles refer to this function by name."""
    return object.__new__(_redirected(original, redirections))
