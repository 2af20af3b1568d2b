"""A cache of dispatch decisions: a call like an earlier one goes straight to its kernel.

Checking arguments and dispatching takes several times as long as a small kernel. Both depend
only on the settings and on the kinds of the tensors, and recognising those is quick.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter
from torch.overrides import handle_torch_function

from nonlin.formula import Formula
from nonlin.kernels.operands import Numbers, Tensors
from nonlin.ops.guard import function_modes, is_traced, tensor_guard
from nonlin.ops.observing import OBSERVERS

# The `TorchFunctionMode`s, of any thread, that get nonlin's calls as they get torch's.
OPEN_MODES: set[object] = set()

_SETTINGS = frozenset({type(None), bool, int, str, tuple, torch.Size, torch.dtype, Formula})
_NOTHING: dict[str, Any] = {}
_MOST_KEYS = 512
# Tensors of one size differ in their shape, layout, dtype and need of a gradient.
_MOST_KINDS = 8


class PreparedCall(NamedTuple):
    """A call that has been checked, and is still to be made."""

    apply: Callable[[Tensors, Numbers], Tensor]
    tensors: Tensors
    numbers: Numbers


def is_followed() -> bool:
    """Whether this thread's calls go through such a mode."""
    return any(mode in OPEN_MODES for mode in function_modes())


def is_deferring() -> bool:
    """Whether that mode fuses them itself. Inside a checkpoint it does not."""
    return any(mode in OPEN_MODES and mode.is_active for mode in function_modes())


def finished(found: Tensor | PreparedCall) -> Tensor:
    return found.apply(found.tensors, found.numbers) if isinstance(found, PreparedCall) else found


class DispatchCache:
    """A function's calls so far. The function gives either its result or a `PreparedCall`.

    That is used again if its tensors were the very arguments, and not copies or views. It has
    to be right for any others with the same settings, kinds of tensors and use of autocast.
    """

    def __init__(self, prepare: Callable[..., Any]) -> None:
        self._prepare = prepare
        self._known: dict[tuple[object, ...], tuple[tuple[Any, Any, Numbers], ...]] = {}

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self.call(arguments, named)

    def call(self, arguments: tuple[Any, ...], named: dict[str, Any] = _NOTHING) -> Any:
        if not is_dynamo_compiling() and OPEN_MODES and is_followed():
            return handle_torch_function(self, (), *arguments, **named)
        if OBSERVERS or is_traced():
            return finished(self._prepare(*arguments, **named))
        key: tuple[object, ...] = tuple(named) if named else ()
        tensors: tuple[Tensor, ...] = ()
        for argument in (*arguments, *named.values()) if named else arguments:
            kind = type(argument)
            if kind is Tensor or kind is Parameter:
                tensors += (argument,)
                key += (argument.numel(),)
            elif kind is float:
                key += kind, argument or str(argument)  # 0.0 equals -0.0.
            elif kind in _SETTINGS:
                key += kind, argument
            else:
                return finished(self._prepare(*arguments, **named))
        for passes, apply, numbers in self._known.get(key, ()):
            if passes(tensors):
                return apply(tensors, numbers)
        found = self._prepare(*arguments, **named)
        if isinstance(found, PreparedCall) and _are_the_same(found.tensors, tensors):
            self._remember(key, found)
        return finished(found)

    def _remember(self, key: tuple[object, ...], ready: PreparedCall) -> None:
        if len(self._known) >= _MOST_KEYS:
            self._known.clear()
        earlier = self._known.get(key, ())[: _MOST_KINDS - 1]
        self._known[key] = ((tensor_guard(ready.tensors), ready.apply, ready.numbers), *earlier)


def _are_the_same(ours: Tensors, given: Tensors) -> bool:
    """One tensor that is given twice would hide a change of order."""
    identities = list(map(id, given))
    return list(map(id, ours)) == identities and len(set(identities)) == len(identities)
