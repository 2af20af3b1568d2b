"""A private copy of a module, on which its forward can be run without side effects."""

import copy
import itertools
import random
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nonlin.activations.activation import Activation
from nonlin.activations.signature import signature_of
from nonlin.formula import Formula, capture
from nonlin.workloads.preserving import RandomState

# No activation comes near these limits. They keep each check's cost independent of the model's
# size.
_MAX_MODULES = 8
_MAX_VALUES = 1000

_HOOK_TABLES = frozenset(name for name in vars(nn.Module()) if "hooks" in name and name[0] == "_")
# Attributes that wrap a module's call. The copy does not get them.
_CALL_WRAPPERS = _HOOK_TABLES | {"forward", "_old_forward", "_hf_hook", "_compiled_call_impl"}


def takes_one_argument(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return False
    forward = type(module).forward
    if forward is nn.Module.forward:
        return False
    try:
        signature_of(forward).bind(module, None)
    except (TypeError, ValueError):
        return False
    return True


def is_small(module: nn.Module) -> bool:
    """Whether the module is small, and holds no tensor but scalars and per-channel vectors."""
    values = list(itertools.islice(_reachable(module), _MAX_VALUES + 1))
    modules = {id(value) for value in values if isinstance(value, nn.Module)}
    if len(values) > _MAX_VALUES or len(modules) > _MAX_MODULES:
        return False
    return all(_is_vector(value) for value in values if isinstance(value, Tensor))


def sandbox_copy(module: nn.Module) -> nn.Module:
    """A copy without hooks, in float32 on the CPU, with its parameters frozen.

    Matrices become meta tensors, so the cost does not depend on their size.
    """
    replacements: dict[int, Any] = {}
    for value in _reachable(module):
        if isinstance(value, Tensor):
            replacements[id(value)] = _cheap_copy(value)
        elif isinstance(value, nn.Module):
            for name, caller in vars(value).items():
                if name in _CALL_WRAPPERS and caller is not None:
                    replacements[id(caller)] = OrderedDict() if isinstance(caller, dict) else None
    sandboxed = copy.deepcopy(module, replacements)
    for member in sandboxed.modules():
        vars(member).pop("forward", None)
    return sandboxed


@contextmanager
def forbid_side_effects(sandboxed: nn.Module) -> Iterator[None]:
    """Raise ValueError if the body changes the copy or draws a random number."""
    state, random_state = _state(sandboxed), RandomState()
    try:
        yield
    finally:
        if random_state.has_changed():
            random_state.restore()
            raise ValueError("It draws random numbers.")
    if state != _state(sandboxed):
        raise ValueError("Its forward changes the module's state.")


def traced_formula(module: nn.Module) -> Formula | None:
    """The module's formula, or None unless it has the same one in training and evaluation."""
    like = torch.ones(2, 1, dtype=torch.float32, device="cpu")
    formulas = set()
    try:
        if "forward" in vars(module) or not takes_one_argument(module) or not is_small(module):
            return None
        for training in (False, True):
            sandboxed = sandbox_copy(module).train(training)
            with forbid_side_effects(sandboxed):
                formulas.add(capture(sandboxed.forward, like=like).formula)
    except Exception:  # The user's code ran on a traced value, and may raise anything.
        return None
    return formulas.pop() if len(formulas) == 1 else None


def _is_vector(tensor: Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor) and sum(length != 1 for length in tensor.shape) <= 1


def _cheap_copy(tensor: Tensor) -> Tensor:
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    if not _is_vector(tensor):
        values = torch.empty(tensor.shape, dtype=dtype, device="meta")
    elif tensor.is_meta or type(tensor) not in (Tensor, nn.Parameter):
        values = torch.ones(tensor.shape, dtype=dtype, device="cpu")
    else:
        values = tensor.detach().to("cpu", dtype, copy=True)
    return nn.Parameter(values, requires_grad=False) if isinstance(tensor, nn.Parameter) else values


def _state(module: nn.Module) -> list[object]:
    """A summary of the module's contents that differs after any change to them."""
    return [_summary(value) for value in _reachable(module)]


def _summary(value: object) -> object:
    if isinstance(value, Tensor):
        # Writes through .data do not bump the version counter, so the values are compared too.
        values = None if value.is_meta else value.detach().double().numpy().tobytes()
        return id(value), value._version, values
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, torch.Generator):
        return value.get_state().numpy().tobytes()
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    return repr(value) if isinstance(value, int | float | str) else id(value)


def _reachable(module: nn.Module) -> Iterator[object]:
    """The module and every object that it refers to, except its hooks."""
    pending: list[object] = [module]
    opened = set()
    while pending:
        value = pending.pop()
        yield value
        if id(value) not in opened:
            opened.add(id(value))
            pending.extend(itertools.islice(_contents(value), _MAX_VALUES + 1))


def _contents(value: object) -> Iterator[object]:
    match value:
        case nn.Module():
            yield from (held for name, held in vars(value).items() if name not in _CALL_WRAPPERS)
        case dict():
            yield from value.values()
        case list() | tuple() | set() | frozenset():
            yield from value
        case MethodType():
            yield value.__self__
        case partial():
            yield from (value.func, value.args, value.keywords)
        case Tensor() | type() | FunctionType() | ModuleType():
            return
        case Activation() | Formula():  # These are immutable, apart from their caches.
            return
        case _:
            yield from getattr(value, "__dict__", {}).values()
