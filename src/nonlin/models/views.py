"""Views of a deferred tensor, which wait with it so that a rule can see what is behind them."""

from typing import Any

import torch
from torch import Tensor

from nonlin.models.deferred import is_pending
from nonlin.models.effects import named
from nonlin.models.meta import Kind, Meta

VIEWS = frozenset(
    named(Tensor, "view reshape flatten contiguous transpose permute squeeze narrow __getitem__")
    | named(torch, "reshape flatten transpose permute squeeze narrow")
)


def view_meta(func: Any, args: Any, kwargs: dict[str, Any]) -> Meta | None:
    """Of a view of a deferred tensor, or a copy of one. None if it needs any other tensor."""
    tensor, *others = args
    if not all(map(_is_fixed, (*others, *kwargs.values()))):
        return None
    kind = tensor.nonlin_expr.meta.result
    model = torch.empty_strided(kind.shape, kind.strides, dtype=kind.dtype, device="meta")
    result = func(model, *others, **kwargs)
    if result is model:
        return Meta(kind, returns_input=True)
    is_alias = result.untyped_storage() is model.untyped_storage()
    is_copy = func in (
        Tensor.contiguous,
        Tensor.reshape,
        Tensor.flatten,
        torch.reshape,
        torch.flatten,
    )
    if result.dtype != kind.dtype or not result.numel() or not (is_alias or is_copy):
        return None
    found = Kind(kind.dtype, result.shape, result.stride(), kind.requires_grad, kind.device)
    return Meta.of_view(found, result.storage_offset() if is_alias else None)


def _is_fixed(argument: object) -> bool:
    """Whether it cannot change before the call runs, as a tensor or a list could."""
    if isinstance(argument, slice):
        argument = argument.start, argument.stop, argument.step
    if isinstance(argument, tuple):
        return all(map(_is_fixed, argument))
    return argument is None or argument is ... or type(argument) is int


def keeps_rows(base: Kind, view: Kind) -> bool:
    """Whether only the leading dimensions differ, as between a batch and a matrix of its tokens."""
    is_alike = base.shape[-1:] == view.shape[-1:] and base.numel == view.numel
    return is_alike and base.is_contiguous and view.is_contiguous


def behind(operand: Any) -> Any:
    """The call that an operand is a view of, if it `keeps_rows` and is that call's only user."""
    while is_pending(operand) and operand.meta.is_view and is_pending(base := operand.arguments[0]):
        if base.users > 1 or not keeps_rows(base.meta.result, operand.meta.result):
            break
        operand = base
    return operand
