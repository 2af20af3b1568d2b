"""Views of a deferred tensor. They are deferred too, so that a rule can look through them."""

from typing import Any

import torch
from torch import Tensor

from nonlin.models.deferred import is_pending
from nonlin.models.effects import named
from nonlin.models.meta import Meta, TensorSpec

VIEWS = frozenset(
    named(Tensor, "view reshape flatten contiguous transpose permute squeeze narrow __getitem__")
    | named(torch, "reshape flatten transpose permute squeeze narrow")
)
_MAY_COPY = named(Tensor, "contiguous reshape flatten") | named(torch, "reshape flatten")


def view_meta(func: Any, args: Any, kwargs: dict[str, Any]) -> Meta | None:
    """The Meta of a view or copy of a deferred tensor. None if an index is a tensor or a list."""
    tensor, *others = args
    if not all(map(_is_fixed, (*others, *kwargs.values()))):
        return None
    spec = tensor.nonlin_expr.meta.result
    meta_tensor = torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device="meta")
    result = func(meta_tensor, *others, **kwargs)
    if result is meta_tensor:
        return Meta(spec, returns_input=True)
    is_alias = result.untyped_storage() is meta_tensor.untyped_storage()
    if result.dtype != spec.dtype or not result.numel() or not (is_alias or func in _MAY_COPY):
        return None
    found = TensorSpec(spec.dtype, result.shape, result.stride(), spec.requires_grad, spec.device)
    return Meta.of_view(found, result.storage_offset() if is_alias else None)


def _is_fixed(argument: object) -> bool:
    """Whether the argument cannot change before the call runs, as a tensor or a list could."""
    if isinstance(argument, slice):
        argument = argument.start, argument.stop, argument.step
    if isinstance(argument, tuple):
        return all(map(_is_fixed, argument))
    return argument is None or argument is ... or type(argument) is int


def keeps_rows(base: TensorSpec, view: TensorSpec) -> bool:
    """Whether a view changes only the leading dimensions, as flattening batch and tokens does."""
    is_alike = base.shape[-1:] == view.shape[-1:] and base.numel == view.numel
    return is_alike and base.is_contiguous and view.is_contiguous


def skip_views(operand: Any) -> Any:
    """The call beneath any views that satisfy `keeps_rows` and are their base's only user."""
    while is_pending(operand) and operand.meta.is_view and is_pending(base := operand.arguments[0]):
        if base.users > 1 or not keeps_rows(base.meta.result, operand.meta.result):
            break
        operand = base
    return operand
