"""A private copy of a module, on which its forward can be tried without consequences."""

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
from nonlin.formula import Capture, Formula, capture

# No activation comes near these. They keep the cost of each look independent of the model's size.
_MOST_MODULES = 8
_MOST_VALUES = 1000

_HOOK_TABLES = frozenset(name for name in vars(nn.Module()) if "hooks" in name and name[0] == "_")
# What calls a module from outside. Its copy goes without.
_CALLERS = _HOOK_TABLES | {"forward", "_old_forward", "_hf_hook", "_compiled_call_impl"}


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
    values = list(itertools.islice(_reachable(module), _MOST_VALUES + 1))
    modules = {id(value) for value in values if isinstance(value, nn.Module)}
    if len(values) > _MOST_VALUES or len(modules) > _MOST_MODULES:
        return False
    return all(_is_vector(value) for value in values if isinstance(value, Tensor))


def copy_for_trial(module: nn.Module) -> nn.Module:
    """A copy without hooks, in float32 on the CPU, with its parameters frozen.

    Matrices come as meta tensors, so the copy costs the same however large they are.
    """
    replacements: dict[int, Any] = {}
    for value in _reachable(module):
        if isinstance(value, Tensor):
            replacements[id(value)] = _stand_in(value)
        elif isinstance(value, nn.Module):
            for name, caller in vars(value).items():
                if name in _CALLERS and caller is not None:
                    replacements[id(caller)] = OrderedDict() if isinstance(caller, dict) else None
    sandboxed = copy.deepcopy(module, replacements)
    for member in sandboxed.modules():
        vars(member).pop("forward", None)
    return sandboxed


@contextmanager
def without_consequences(sandboxed: nn.Module) -> Iterator[None]:
    """Raise ValueError if the body changes the copy or draws a random number."""
    state = _state(sandboxed)
    torch_state = torch.get_rng_state()
    python_state = random.getstate()
    numpy_state = _numpy_state()
    try:
        yield
    finally:
        drew = (
            not torch.equal(torch_state, torch.get_rng_state())
            or python_state != random.getstate()
            or not all(map(np.array_equal, numpy_state, _numpy_state()))
        )
        if drew:
            torch.set_rng_state(torch_state)
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            raise ValueError("It draws random numbers.")
    if state != _state(sandboxed):
        raise ValueError("Its forward changes the module's state.")


def trace_copy(module: nn.Module, like: Tensor, training: bool) -> Capture:
    """The formula of a module's copy. This raises, with any error, if it has none."""
    if "forward" in vars(module) or not takes_one_argument(module) or not is_small(module):
        raise ValueError("It is no activation.")
    sandboxed = copy_for_trial(module).train(training)
    with without_consequences(sandboxed):
        return capture(sandboxed.forward, like=like)


def _is_vector(tensor: Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor) and sum(length != 1 for length in tensor.shape) <= 1


def _stand_in(tensor: Tensor) -> Tensor:
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    if not _is_vector(tensor):
        values = torch.empty(tensor.shape, dtype=dtype, device="meta")
    elif tensor.is_meta or type(tensor) not in (Tensor, nn.Parameter):
        values = torch.ones(tensor.shape, dtype=dtype, device="cpu")
    else:
        values = tensor.detach().to("cpu", dtype, copy=True)
    return nn.Parameter(values, requires_grad=False) if isinstance(tensor, nn.Parameter) else values


def _state(module: nn.Module) -> list[object]:
    """A summary that differs after any change to what the module holds."""
    return [_summary(value) for value in _reachable(module)]


def _summary(value: object) -> object:
    if isinstance(value, Tensor):
        # Writes through .data leave the version counter alone, so the values themselves count.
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
    """The module and all that it holds, short of its hooks."""
    pending: list[object] = [module]
    opened = set()
    while pending:
        value = pending.pop()
        yield value
        if id(value) not in opened:
            opened.add(id(value))
            pending.extend(itertools.islice(_contents(value), _MOST_VALUES + 1))


def _contents(value: object) -> Iterator[object]:
    match value:
        case nn.Module():
            yield from (held for name, held in vars(value).items() if name not in _CALLERS)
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
        case Activation() | Formula():  # They never change, though their caches grow.
            return
        case _:
            yield from getattr(value, "__dict__", {}).values()


def _numpy_state() -> Any:
    return np.random.get_state()
