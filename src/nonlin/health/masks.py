"""Which positions are padding, read from the arguments that each module is called with."""

import functools
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from nonlin.activations.signature import signature_of

# In torch's masks True or -inf is padding. In the others a 1 is a token.
_PADDING = ("src_key_padding_mask", "tgt_key_padding_mask", "key_padding_mask", "padding_mask")
_OWN = ("attention_mask", *_PADDING)
# A decoder gets its encoder's mask under these names. If it has no mask of its own, it has no
# padding.
_ENCODER = ("encoder_attention_mask", "memory_key_padding_mask")
_NAMES = frozenset({*_OWN, *_ENCODER})


class Mask(NamedTuple):
    # (batch, tokens), and True for a real token.
    keep: Tensor
    batch_first: bool

    def fitted(self, x: Tensor, dim: int) -> Tensor | None:
        """`keep` in the shape of x without dimension `dim`, or None if it does not fit x."""
        others = tuple(length for axis, length in enumerate(x.shape) if axis != dim)
        either = (self.keep, self.keep.T) if self.batch_first else (self.keep.T, self.keep)
        for keep in (*either, either[0].flatten()):
            if keep.shape == others:
                return keep
        return None


def mask_within(module: nn.Module, args: Any, kwargs: Any, outer: Mask | None) -> Mask | None:
    """The mask that applies inside this call of the module."""
    positions = _mask_arguments(cast(Any, type(module)))
    if not positions and _NAMES.isdisjoint(kwargs):
        return outer
    given = {name: args[index] for name, index in positions if index < len(args)} | kwargs
    for name in _OWN:
        mask = given.get(name)
        if isinstance(mask, Tensor) and mask.ndim == 2:
            is_additive = mask.is_floating_point() and bool((mask < 0).any())
            keep = mask == 0 if name in _PADDING or is_additive else mask != 0
            return None if bool(keep.all()) else Mask(keep, _is_batch_first(module))
    is_decoder = any(getattr(given.get(name), "ndim", 0) == 2 for name in _ENCODER)
    return None if is_decoder else outer


def without_padding(gradient: Tensor, mask: Mask | None) -> Tensor:
    keep = mask.fitted(gradient, gradient.ndim - 1) if mask and gradient.ndim == 3 else None
    return gradient if keep is None else gradient * keep[..., None].to(gradient.device, torch.bool)


@functools.lru_cache(maxsize=1024)
def _mask_arguments(cls: Any) -> list[tuple[str, int]]:
    """The name and position of each mask argument of the class's `forward`."""
    try:
        names = list(signature_of(cls.forward).parameters)[1:]
    except (TypeError, ValueError, AttributeError):
        return []
    return [(name, index) for index, name in enumerate(names) if name in _NAMES]


def _is_batch_first(module: nn.Module) -> bool:
    attention = (each for each in module.modules() if isinstance(each, nn.MultiheadAttention))
    return next((each.batch_first for each in attention), True)
