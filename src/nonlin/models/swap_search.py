"""Finding where a model uses an activation, and preparing its replacement for each place."""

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
from nonlin.models.sandbox import traced_formula
from nonlin.models.swap_places import replace

# Functions that compute an activation with another name.
_COMPUTES = {
    "gelu": {"gelu_tanh"},
    "geglu": {"gelu", "gelu_tanh"},
    "glu": {"sigmoid"},
    "reglu": {"relu"},
    "swiglu": {"silu"},
}


class Search:
    """One search of a model for `old`. It does not change the model."""

    def __init__(self, old: Any, new: Activation | nn.Module, is_selected: Callable[[str], bool]):
        self.old_class = old if isinstance(old, type) else None
        self.old_name = old.__name__ if self.old_class else get(old).name
        self.old = frozenset() if self.old_class else _forms_of(get(old))
        self.function_names = self.old | {
            name for name, computed in _COMPUTES.items() if self.old & computed
        }
        self.new, self.is_selected = new, is_selected
        self.template = new if isinstance(new, nn.Module) else new.module()
        self.others: set[str] = set()
        # Keyed by the id of the old module, so that a shared module stays shared.
        self.made: dict[int, nn.Module] = {}

    def changes(self, module: nn.Module, path: str) -> Iterator[tuple[str, partial[None]]]:
        """Each place's path, and a call that swaps it. Its first argument is the changed module."""
        if isinstance(module, torch.jit.ScriptModule):
            raise TypeError(f"{path or 'The model'} is TorchScript, which cannot be changed.")
        if self.is_selected(path) and self.function_names & functions_named(module):
            if isinstance(self.new, nn.Module):
                raise ValueError(
                    f"{path or 'The model'} calls {self.old_name} as a function, which a module "
                    "cannot replace. Give `new` as a name or a formula, or leave that layer out."
                )
            yield path, partial(redirect, module, Redirection(self.old, self.new))
        for name, member in [*vars(module).items(), *module._modules.items()]:
            inner = f"{path}.{name}" if path else name
            identity = self._identify(member)
            # A function has no path of its own, so it is selected with the module that holds it.
            is_chosen = self.is_selected(inner) or (
                name not in module._modules and self.is_selected(path)
            )
            if identity is None and name in module._modules and member is not None:
                yield from self.changes(member, inner)
            elif identity in (*self.old, self.old_name) and is_chosen:
                yield inner, partial(replace, module, name, self._replacement(member, module))
            elif identity is not None:
                self.others.add(identity)

    def _identify(self, member: object) -> str | None:
        """The activation's name if this module or function is an activation, and otherwise None."""
        if self.old_class is not None:
            return self.old_name if isinstance(member, self.old_class) else None
        if isinstance(member, Activation):
            return member.name if member.name in self.old else identity_of(member)
        if is_plain_module(member):
            return self._identify(member.activation)
        if isinstance(member, nn.Module):
            return self._identify_module(member)
        function = getattr(member, "func", member)
        is_from_torch = isinstance(function, FunctionType | BuiltinFunctionType) and (
            function.__module__ or ""
        ).startswith("torch")
        with suppress(ValueError, TypeError, RuntimeError):
            return name_of(capture(member).formula) if is_from_torch else None  # type: ignore[arg-type]
        return None

    def _identify_module(self, module: nn.Module) -> str | None:
        cls = type(module)
        # Match by class name, so that any slope counts as leaky_relu.
        if cls.__module__ == nn.ReLU.__module__:
            with suppress(ValueError):
                if (name := get(cls.__name__).name) in self.old:
                    return name
        if isinstance(module, nn.Sequential):
            return None
        formula = traced_formula(module)
        with suppress(Exception):  # Naming evaluates the formula, which the user's code has built.
            return name_of(formula) if formula is not None and formula.size else None
        return None

    def _replacement(self, member: Any, parent: nn.Module) -> Any:
        if not isinstance(member, nn.Module) and not isinstance(self.new, nn.Module):
            return self.new
        if id(member) not in self.made:
            made = copy.deepcopy(self.template).train(getattr(member, "training", parent.training))
            weight = next(parent.parameters(), None)
            if weight is not None and weight.is_floating_point():
                made.to(weight.device, weight.dtype)
            # A caller may ignore the result of an activation that works in place.
            if getattr(member, "inplace", False) and isinstance(made, ActivationModule):
                made.inplace = True
            self.made[id(member)] = made
        return self.made[id(member)]


def _forms_of(activation: Activation) -> frozenset[str]:
    """The activation's name, and the names of what it computes with each choice of its options."""
    forms = {activation.name, identity_of(activation)}
    for choice in itertools.product(*activation.options.values()):
        options = dict(zip(activation.options, choice, strict=True))
        with suppress(ValueError, TypeError):
            forms.add(name_of(capture(partial(activation, **options)).formula))
    return frozenset(forms)
