"""Changing an activation that a module calls as a function, by giving the module a subclass."""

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
from nonlin.models.source import words_in_forward
from nonlin.ops.observing import unobserved_by
from nonlin.workloads.preserving import set_class

_RECIPE = "_nonlin_redirections"
_CHILDREN = frames.CHECKPOINTS_AND_CHILDREN - frames.CHECKPOINTS


@dataclass(frozen=True)
class Redirection:
    """Calls that compute one of `old` are to apply `new`."""

    old: frozenset[str]
    new: Activation

    def covers(self, call: Call) -> bool:
        if call.function in AMBIGUOUS:
            return False
        return call.function in self.old or name_of(call.formula) in self.old


class _Redirecting(Interceptor):
    def __init__(self, redirections: tuple[Redirection, ...], mark: int) -> None:
        super().__init__()
        self.redirections, self.mark = redirections, mark

    def activation(self, call: Call, run: Callable[[], Tensor]) -> Tensor:
        new = None
        for each in self.redirections if frames.is_beneath(self.mark, _CHILDREN) else ():
            if each.covers(call) if new is None else identity_of(new) in each.old:
                new = each.new
        if new is None:
            return run()
        if not frames.is_beneath(self.mark, frames.CHECKPOINTS):
            raise RuntimeError(
                "A swapped activation is called inside a checkpointed function or an "
                "autograd.Function, whose backward would use the old one. Make it a module."
            )
        with unobserved_by(self._formula):  # So that an accelerated model can defer it.
            if call.up is None:
                return new(call.x, inplace=call.inplace)
            return new.gated(call.x, call.up)


def redirect(module: nn.Module, redirection: Redirection) -> None:
    """The class keeps its name."""
    redirections = (*redirections_of(module), redirection)
    set_class(module, _redirected(original_class(module), redirections))


def original_class(module: nn.Module) -> type:
    return vars(type(module)).get(_RECIPE, (type(module), ()))[0]


def redirections_of(module: nn.Module) -> tuple[Redirection, ...]:
    return vars(type(module)).get(_RECIPE, (None, ()))[1]


def functions_named(module: nn.Module) -> set[str]:
    """The names that the module's code may call, with what earlier swaps made of them."""
    words = {word.strip("_") for word in words_in_forward(original_class(module))}
    for each in redirections_of(module):
        words = (words - each.old) | {identity_of(each.new)}
    return words


def identity_of(activation: Activation) -> str:
    return name_of(activation.usual_formula or activation.formula)


@functools.cache
def _redirected(
    original: type[nn.Module], redirections: tuple[Redirection, ...]
) -> type[nn.Module]:

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # Which call is whose is read from the frames.
            return torch.compiler.disable(forward)(self, *args, **kwargs)
        with _Redirecting(redirections, frames.here()).listening():
            return original.forward(self, *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return blank_instance, (original, redirections), self.__getstate__()

    def refuse_script(self: nn.Module) -> None:
        raise RuntimeError(f"TorchScript would compile {original.__name__}'s old activation.")

    members = {
        "forward": functools.wraps(original.forward)(forward),
        "__module__": original.__module__,  # transformers tells its own classes by this.
        _RECIPE: (original, redirections),
        "__reduce_ex__": reduce,
        "__prepare_scriptable__": refuse_script,
    }
    return type(original.__name__, (original,), members)


def blank_instance(original: type, redirections: tuple[Redirection, ...]) -> nn.Module:
    """Where copying and unpickling start from. Saved models refer to this function by name."""
    return object.__new__(_redirected(original, redirections))
