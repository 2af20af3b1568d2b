"""Reading a call's arguments, to find whether it can be deferred and what it will return.

This runs for every deferrable call, so the result is cached by the arguments' metadata.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter

from nonlin.formula import Formula
from nonlin.kernels.backends import has_kernels
from nonlin.models import thresholds
from nonlin.models.deferred import Deferred, Expr, spec_of
from nonlin.models.meta import Meta, find_meta, is_constant
from nonlin.models.state import State
from nonlin.ops.guard import KERNEL_DTYPES, base_of

_SETTINGS = {type(None), bool, str, torch.dtype, torch.device, torch.memory_format, Formula}
# These reject some numbers, so the cache key includes each number's value.
_CHECK_NUMBERS = {F.hardtanh, F.softshrink, F.celu}
_MAX_CACHED = 4096

_cache: dict[tuple[Any, ...], Meta | None] = {}


def parse(
    func: Any, args: Any, kwargs: dict[str, Any], state: State
) -> tuple[list[Any], list[Expr | Tensor], Meta] | None:
    """The call's arguments, operands and Meta as `Expr` takes them, or None if it must run now."""
    if state.is_traced or not args:
        return None
    arguments = [*args, *kwargs.values()]
    operands: list[Any] = []
    key = [getattr(func, "key", func), state.grad_enabled, state.autocast]
    key += thresholds.deferred(state.grad_enabled), torch.get_default_dtype(), *kwargs
    for index, each in enumerate(arguments):
        cls = type(each)
        if cls is Deferred:
            expr = each.nonlin_expr
            if (
                expr.tensor is None
                and expr.state is not state
                and expr.state.grad_mode != state.grad_mode
            ):
                expr.compute()  # Logits that were deferred in another grad mode.
            if expr.tensor is None:
                arguments[index] = expr
                operands.append(expr)
                key.append(expr.meta.result)
                continue
            arguments[index], each, cls = expr.tensor, expr.tensor, Tensor
        if cls is Tensor or cls is Parameter:
            if not _has_own_memory(each, state):
                return None
            operands.append(each)
            key += each.dtype, each.shape, each.stride(), each.requires_grad, each.device
        elif cls in _SETTINGS:
            key.append(each)
        elif cls is int or isinstance(each, float):
            key += (cls, each) if is_constant(each) or func in _CHECK_NUMBERS else (cls,)
        elif isinstance(each, list | tuple) and all(type(item) is int for item in each):
            key.append(tuple(each))
        else:
            return None
    if (meta := _cache.get(whole := tuple(key), _cache)) is _cache:
        if len(_cache) >= _MAX_CACHED:
            _cache.clear()
        meta = _cache[whole] = _find(func, arguments, tuple(kwargs), state)
    return meta and (arguments, operands, meta)  # type: ignore[return-value]


def _has_own_memory(tensor: Tensor, state: State) -> bool:
    """False if a NumPy array may share the tensor's memory, and so write to it undetected.

    Parameters count as owning theirs, because they are often mapped from a file. So does any tensor
    inside a checkpoint: making an array of it after the forward must not change the recomputation.
    """
    try:
        storage = tensor.untyped_storage()
    except NotImplementedError:
        return False
    is_own = storage.resizable() or state.hooks or type(base_of(tensor)) is Parameter
    return bool(is_own) and not tensor.is_nested


def _find(func: Any, arguments: list[Any], names: tuple[str, ...], state: State) -> Meta | None:
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    if not all(each.dtype in KERNEL_DTYPES and has_kernels(each.device) for each in tensors):
        return None
    specs = [spec_of(each) if isinstance(each, Expr | Tensor) else each for each in arguments]
    has_deferred_input = any(type(each) is Expr for each in arguments)
    return find_meta(func, specs, names, state.grad_enabled, has_deferred_input)
