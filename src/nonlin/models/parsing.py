"""Reading a call's arguments: whether it can be deferred, and to what result.

This runs for every known call, so all that follows from the kinds of the arguments is cached.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter

from nonlin.formula import Formula
from nonlin.kernels.backends import has_kernels
from nonlin.models import thresholds
from nonlin.models.deferred import Deferred, Expr, kind_of
from nonlin.models.meta import Meta, find_meta, is_constant
from nonlin.models.state import State
from nonlin.ops.guard import KERNEL_DTYPES, base_of

_SETTINGS = {type(None), bool, str, torch.dtype, torch.device, torch.memory_format, Formula}
# These refuse some numbers, so each needs its own trial.
_CHECK_NUMBERS = {F.hardtanh, F.softshrink, F.celu}
_MOST_KNOWN = 4096

_known: dict[tuple[Any, ...], Meta | None] = {}


def parse(
    func: Any, args: Any, kwargs: dict[str, Any], state: State
) -> tuple[list[Any], list[Expr | Tensor], Meta] | None:
    """The arguments and the operands among them, with an Expr for each deferred tensor."""
    if state.is_traced or not args:
        return None
    arguments = [*args, *kwargs.values()]
    operands: list[Any] = []
    key = [getattr(func, "key", func), state.grad_enabled, state.autocast]
    key += thresholds.deferred(state.grad_enabled), torch.get_default_dtype(), *kwargs
    for index, each in enumerate(arguments):
        kind = type(each)
        if kind is Deferred:
            expr = each.nonlin_expr
            if expr.tensor is None and expr.state is not state and expr.state[:2] != state[:2]:
                expr.compute()  # Logits from another grad mode.
            if expr.tensor is None:
                arguments[index] = expr
                operands.append(expr)
                key.append(expr.meta.result)
                continue
            arguments[index], each, kind = expr.tensor, expr.tensor, Tensor
        if kind is Tensor or kind is Parameter:
            if not _has_own_memory(each, state):
                return None
            operands.append(each)
            key += each.dtype, each.shape, each.stride(), each.requires_grad, each.device
        elif kind in _SETTINGS:
            key.append(each)
        elif kind is int or isinstance(each, float):
            key += (kind, each) if is_constant(each) or func in _CHECK_NUMBERS else (kind,)
        elif isinstance(each, list | tuple) and all(type(item) is int for item in each):
            key.append(tuple(each))
        else:
            return None
    if (meta := _known.get(whole := tuple(key), _known)) is _known:
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        meta = _known[whole] = _find(func, arguments, tuple(kwargs), state)
    return meta and (arguments, operands, meta)  # type: ignore[return-value]


def _has_own_memory(tensor: Tensor, state: State) -> bool:
    """False if a NumPy array could write to it unseen. Weights are often mapped from a file.

    Reading it as an array between a checkpoint's two runs must not change what they do.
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
    kinds = [kind_of(each) if isinstance(each, Expr | Tensor) else each for each in arguments]
    waits = any(type(each) is Expr for each in arguments)
    return find_meta(func, kinds, names, state.grad_enabled, waits)
