"""Finding where a model has an activation, and what would replace it there."""

import copy
import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import nn

from nonlin.activations.activation import Activation
from nonlin.activations.module import ActivationModule, is_plain_module
from nonlin.activations.registry import get
from nonlin.formula import capture
from nonlin.models.naming import name_of
from nonlin.models.redirection import Redirection, functions_named, identity_of, redirect
from nonlin.models.sandbox import trace_copy
from nonlin.models.swap_places import replace

# Functions that compute an activation of another name.
_CALLED = {
    "gelu": {"gelu_tanh"},
    "geglu": {"gelu", "gelu_tanh"},
    "glu": {"sigmoid"},
    "reglu": {"relu"},
    "swiglu": {"silu"},
}


class Search:
    """`changes` gives each place's path with a call that changes it, and changes nothing."""

    def __init__(self, old: Any, new: Activation | nn.Module, wanted: Callable[[str], bool]):
        self.old_class = old if isinstance(old, type) else None
        self.old_name = old.__name__ if self.old_class else get(old).name
        self.old = frozenset() if self.old_class else _forms_of(get(old))
        self.words = self.old | {word for word, forms in _CALLED.items() if self.old & forms}
        self.new, self.wanted = new, wanted
        self.template = new if isinstance(new, nn.Module) else new.module()
        self.others: set[str] = set()
        # By the identity of the old module, so that what was shared stays shared.
        self.made: dict[int, nn.Module] = {}

    def changes(self, module: nn.Module, path: str) -> Iterator[tuple[str, partial[None]]]:
        """Each call's first argument is the module that it changes."""
        if isinstance(module, torch.jit.ScriptModule):
            raise TypeError(f"{path or 'The model'} is TorchScript, which cannot be changed.")
        if self.wanted(path) and self.words & functions_named(module):
            if isinstance(self.new, nn.Module):
                raise ValueError(
                    f"{path or 'The model'} calls {self.old_name} as a function, where a module "
                    "has no place. Give `new` as a name or a formula, or leave that layer out."
                )
            yield path, partial(redirect, module, Redirection(self.old, self.new))
        for name, held in [*vars(module).items(), *module._modules.items()]:
            inner = f"{path}.{name}" if path else name
            identity = self._identify(held)
            # A function is no layer of its own, so it goes with the module that holds it.
            is_wanted = self.wanted(inner) or (name not in module._modules and self.wanted(path))
            if identity is None and name in module._modules and held is not None:
                yield from self.changes(held, inner)
            elif identity in (*self.old, self.old_name) and is_wanted:
                yield inner, partial(replace, module, name, self._replacement(held, module))
            elif identity is not None:
                self.others.add(identity)

    def _identify(self, held: object) -> str | None:
        """The name of the activation that a module or a function is, if it is one."""
        if self.old_class is not None:
            return self.old_name if isinstance(held, self.old_class) else None
        if isinstance(held, Activation):
            return held.name if held.name in self.old else identity_of(held)
        if is_plain_module(held):
            return self._identify(held.activation)
        if isinstance(held, nn.Module):
            return self._identify_module(held)
        function = getattr(held, "func", held)
        is_torchs = isinstance(function, FunctionType | BuiltinFunctionType) and (
            function.__module__ or ""
        ).startswith("torch")
        with suppress(ValueError, TypeError, RuntimeError):
            return name_of(capture(held).formula) if is_torchs else None  # type: ignore[arg-type]
        return None

    def _identify_module(self, module: nn.Module) -> str | None:
        cls = type(module)
        if cls.__module__ == nn.ReLU.__module__:  # By name, so that any slope is leaky_relu.
            with suppress(ValueError):
                if (name := get(cls.__name__).name) in self.old:
                    return name
        if isinstance(module, nn.Sequential):
            return None
        like = torch.ones(2, 1, dtype=torch.float32, device="cpu")
        with suppress(Exception):  # Someone else's code ran on a traced value.
            (formula,) = {trace_copy(module, like, mode).formula for mode in (False, True)}
            return name_of(formula) if formula.size else None
        return None

    def _replacement(self, held: Any, parent: nn.Module) -> Any:
        if not isinstance(held, nn.Module) and not isinstance(self.new, nn.Module):
            return self.new
        if id(held) not in self.made:
            made = copy.deepcopy(self.template).train(getattr(held, "training", parent.training))
            weight = next(parent.parameters(), None)
            if weight is not None and weight.is_floating_point():
                made.to(weight.device, weight.dtype)
            # A caller may ignore the result of an activation that works in place.
            if getattr(held, "inplace", False) and isinstance(made, ActivationModule):
                made.inplace = True
            self.made[id(held)] = made
        return self.made[id(held)]


def _forms_of(activation: Activation) -> frozenset[str]:
    """Its name, and the names of what it computes under each choice of its options."""
    forms = {activation.name, identity_of(activation)}
    for choice in itertools.product(*activation.options.values()):
        options = dict(zip(activation.options, choice, strict=True))
        with suppress(ValueError, TypeError):
            forms.add(name_of(capture(partial(activation, **options)).formula))
    return frozenset(forms)
