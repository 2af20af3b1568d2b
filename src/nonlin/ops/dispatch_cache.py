"""A cache of dispatch decisions: a call like an earlier one goes straight to its kernel.

Checking arguments and dispatching takes several times as long as a small kernel. Both depend
only on the non-tensor arguments and the tensors' metadata, which are quick to compare.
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

# The open `TorchFunctionMode`s, of all threads, that intercept nonlin's calls as well as torch's.
OPEN_MODES: set[object] = set()

_KEY_TYPES = frozenset({type(None), bool, int, str, tuple, torch.Size, torch.dtype, Formula})
_NO_KEYWORDS: dict[str, Any] = {}
_MOST_KEYS = 512
# A key holds only each tensor's numel, so its entries differ in shape, strides, dtype or
# requires_grad.
_MAX_ENTRIES_PER_KEY = 8


class PreparedCall(NamedTuple):
    """A call whose arguments have been checked, but which has not run yet."""

    apply: Callable[[Tensors, Numbers], Tensor]
    tensors: Tensors
    numbers: Numbers


def _is_intercepted() -> bool:
    """Whether one of `OPEN_MODES` is on this thread's mode stack."""
    return any(mode in OPEN_MODES for mode in function_modes())


def is_deferring() -> bool:
    """Whether such a mode is deferring calls to fuse them. It does not inside a checkpoint."""
    return any(mode in OPEN_MODES and mode.is_active for mode in function_modes())


def run_prepared(call: Tensor | PreparedCall) -> Tensor:
    """Run a prepared call. A tensor is already the result, and is returned as it is."""
    return call.apply(call.tensors, call.numbers) if isinstance(call, PreparedCall) else call


class DispatchCache:
    """Wraps a function that returns either its result or a `PreparedCall`.

    A `PreparedCall` is cached if its tensors are the arguments themselves, not copies or views.
    It must then be valid for any call with the same non-tensor arguments, tensor metadata and
    autocast setting.
    """

    def __init__(self, prepare: Callable[..., Any]) -> None:
        self._prepare = prepare
        self._known: dict[tuple[object, ...], tuple[tuple[Any, Any, Numbers], ...]] = {}

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self.call(arguments, named)

    def call(self, arguments: tuple[Any, ...], named: dict[str, Any] = _NO_KEYWORDS) -> Any:
        if not is_dynamo_compiling() and OPEN_MODES and _is_intercepted():
            return handle_torch_function(self, (), *arguments, **named)
        if OBSERVERS or is_traced():
            return run_prepared(self._prepare(*arguments, **named))
        key: tuple[object, ...] = tuple(named) if named else ()
        tensors: tuple[Tensor, ...] = ()
        for argument in (*arguments, *named.values()) if named else arguments:
            kind = type(argument)
            if kind is Tensor or kind is Parameter:
                tensors += (argument,)
                key += (argument.numel(),)
            elif kind is float:
                key += kind, argument or str(argument)  # 0.0 equals -0.0.
            elif kind in _KEY_TYPES:
                key += kind, argument
            else:
                return run_prepared(self._prepare(*arguments, **named))
        for matches, apply, numbers in self._known.get(key, ()):
            if matches(tensors):
                return apply(tensors, numbers)
        prepared = self._prepare(*arguments, **named)
        if isinstance(prepared, PreparedCall) and _are_the_same(prepared.tensors, tensors):
            self._store(key, prepared)
        return run_prepared(prepared)

    def _store(self, key: tuple[object, ...], call: PreparedCall) -> None:
        if len(self._known) >= _MOST_KEYS:
            self._known.clear()
        earlier = self._known.get(key, ())[: _MAX_ENTRIES_PER_KEY - 1]
        self._known[key] = ((tensor_guard(call.tensors), call.apply, call.numbers), *earlier)


def _are_the_same(ours: Tensors, given: Tensors) -> bool:
    """Whether these are the same tensors in the same order. A repeated one could hide a swap."""
    identities = list(map(id, given))
    return list(map(id, ours)) == identities and len(set(identities)) == len(identities)
