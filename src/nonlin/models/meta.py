"""What a call would give and save, found by making it on tiny tensors of the same kinds.

So dtypes, strides and errors are torch's own, under autocast too. The answer depends on nothing but
the function and the kinds of its arguments.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from nonlin.formula import FormulaError
from nonlin.formula.graph import Node, walk
from nonlin.formula.primitives import SELECTIONS
from nonlin.models import operators, thresholds
from nonlin.ops.dispatch_cache import DispatchCache
from nonlin.ops.guard import KERNEL_DTYPES, version

_DTYPES = KERNEL_DTYPES | {torch.bool}
_CONSTANTS = frozenset(halves / 2 for halves in range(-64, 65))
# With only these, one of torch's operations is as fast as memory allows.
_CHEAP = SELECTIONS | {"add", "sub", "mul", "div", "sign", "floor", "round", "with_slopes"}


class Kind(NamedTuple):
    """All of a tensor but its values."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    requires_grad: bool
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "Kind":
        return cls(tensor.dtype, tensor.shape, tensor.stride(), tensor.requires_grad, tensor.device)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_vector(self) -> bool:
        """Whether at most one dimension is longer than 1."""
        return self.numel <= max(self.shape, default=1)

    @property
    def is_contiguous(self) -> bool:
        return self.strides == _dense(self.shape, range(len(self.shape))[::-1])


@dataclass(eq=False)
class Meta:
    result: Kind
    # Its value in terms of `operators.argument`, or None if it is no formula.
    node: Node | None = None
    # The indices of the arguments that `node` has variables for.
    variables: tuple[int, ...] = ()
    returns_input: bool = False
    inplace: bool = False
    # Whether it is large enough for a kernel, and of a dtype that a kernel writes.
    has_kernel: bool = False
    is_projection: bool = False
    reduces: bool = False
    is_costly: bool = False
    is_cast: bool = False
    is_gate: bool = False
    is_random: bool = False
    jumps: bool = False
    # What torch saves for backward: these arguments, its output, and other bytes for each element.
    saves: tuple[int, ...] = ()
    saves_output: bool = False
    saves_bytes: int = 0
    # A view starts this far after its input does. Without an offset it is a copy, as of `reshape`.
    is_view: bool = False
    offset: int | None = None

    @classmethod
    def of_view(cls, result: Kind, offset: int | None) -> "Meta":
        return cls(result, operators.argument(0), (0,), is_view=True, offset=offset)


def find_meta(
    func: Any, arguments: Sequence[Any], names: Sequence[str], grad_enabled: bool, waits: bool
) -> Meta | None:
    """None for a call that is to run at once. `arguments` has a Kind for each tensor.

    A call `waits` if one of them is deferred.
    """
    kinds = {index: each for index, each in enumerate(arguments) if type(each) is Kind}
    if len({kind.device for kind in kinds.values()}) != 1:
        return None
    if type(func) is operators.SeededDropout:
        result = kinds[0]._replace(requires_grad=grad_enabled and kinds[0].requires_grad)
        node = operators.argument(0)
        return Meta(result, node, (0,), inplace=func.inplace, is_random=True, saves_bytes=1)
    try:
        if func is F.linear:
            return _projection(arguments, names, grad_enabled, waits)
        return _formula(func, arguments, names, kinds, grad_enabled, waits)
    except (FormulaError, TypeError, ValueError, RuntimeError, IndexError, AttributeError):
        return None  # torch runs the real call, and may refuse it.


def is_constant(number: float) -> bool:
    """Rewrites need the likes of 1 and 0.5. Other numbers may vary without compiling a kernel."""
    return number in _CONSTANTS and (number != 0 or math.copysign(1, number) > 0)


def _is_large(kind: Kind, grad_enabled: bool) -> bool:
    return kind.numel >= thresholds.on(kind.device.type == "cpu", thresholds.deferred(grad_enabled))


def _formula(
    func: Any,
    arguments: Sequence[Any],
    names: Sequence[str],
    kinds: dict[int, Kind],
    grad_enabled: bool,
    waits: bool,
) -> Meta | None:
    is_gate = func in operators.PRODUCTS or type(func) is DispatchCache
    largest = max(kinds.values(), key=lambda kind: kind.numel)
    shape = np.broadcast_shapes(*[kind.shape for kind in kinds.values()])
    # nonlin's own modules give a vector its dimension by looking at it.
    has_vector = any(kind.numel > 1 and kind.shape != shape for kind in kinds.values())
    if shape != largest.shape or not shape or (has_vector and type(func) is DispatchCache):
        return None
    # A sum of two real tensors starts no formula, nor does a product with a table.
    matrices = [
        e for e in kinds.values() if not (e.is_vector or _is_statistic(e, shape, grad_enabled))
    ]
    is_join = len(matrices) > 1 and not (is_gate and matrices[0].shape == matrices[1].shape)
    is_join = is_join and func is not operators.normalised
    # A small call may yet share a kernel: as a row's statistic, a residual, or what is saved.
    may_be_small = waits and (grad_enabled or is_join or shape[-1] == 1)
    if (is_join and not waits) or not (may_be_small or _is_large(largest, grad_enabled)):
        return None

    varying = [i for i, each in enumerate(arguments) if i in kinds or _is_varying(each)]
    given = [tuple(each) if isinstance(each, list) else each for each in arguments]
    for index in varying:
        given[index] = operators.argument(index)
    is_cast = func in operators.CASTS or func is Tensor.contiguous
    node: Any = given[0] if is_cast else operators.graph_of(func, given, names, _tiny(largest))

    meta = _tried(func, arguments, names, grad_enabled, shape)
    if meta is None or meta.returns_input:
        return meta
    if is_cast:
        if meta.result.dtype in (largest.dtype, torch.bool) or len(kinds) > 1:
            return None
        node = operators.cast_of(node, largest.dtype, meta.result.dtype)
    nodes = walk([node])
    reduces = func in operators.REDUCTIONS
    if (largest.strides[-1] != 1 or shape[-1] < 2) if reduces else meta.result.shape != shape:
        return None
    return replace(
        meta,
        has_kernel=_is_large(meta.result, grad_enabled) and meta.result.dtype != torch.bool,
        node=node,
        variables=tuple(varying),
        reduces=reduces,
        is_costly=not reduces and not all(map(_is_cheap, nodes)),
        is_cast=is_cast,
        is_gate=is_gate,
        jumps=operators.jumps(func, nodes),
    )


def _is_statistic(kind: Kind, shape: tuple[int, ...], grad_enabled: bool) -> bool:
    """Of images: a norm's value for each pixel, or a gate's for each channel of each sample."""
    if not (grad_enabled and kind.requires_grad and len(shape) == 4 and kind.shape != shape):
        return False
    return kind.shape in ((shape[0], 1, *shape[2:]), (*shape[:2], 1, 1))


def _is_varying(argument: Any) -> bool:
    return (type(argument) is int or isinstance(argument, float)) and not is_constant(argument)


def _is_cheap(node: Node) -> bool:
    return (
        not node.args or node.op in _CHEAP or (node.op == "pow" and node.args[1].number in (2, 3))
    )


def _projection(
    arguments: Sequence[Any], names: Sequence[str], grad_enabled: bool, waits: bool
) -> Meta | None:
    x, weight, bias = operators.call_with(
        lambda input, weight, bias=None: (input, weight, bias), arguments, names
    )
    if len(x.shape) < 2 or x.strides[-1] != 1 or weight.shape[1:] != x.shape[-1:]:
        return None
    if names not in ((), ("bias",)) or (bias is not None and bias.shape != weight.shape[:1]):
        return None
    small = [
        kind and kind._replace(shape=(2,) * n, strides=(2, 1)[-n:])
        for kind, n in ((x, 2), (weight, 2), (bias, 1))
    ]
    meta = _tried(F.linear, small, (), grad_enabled, (2, 2))
    shape = (*x.shape[:-1], weight.shape[0])
    strides = _dense(shape, range(len(shape))[::-1])
    result = meta and meta.result._replace(shape=shape, strides=strides)
    return (
        Meta(result, is_projection=True)
        if result and (waits or _is_large(result, grad_enabled))
        else None
    )


def _tried(
    func: Callable[..., Any],
    arguments: Sequence[Any],
    names: Sequence[str],
    grad_enabled: bool,
    shape: tuple[int, ...],
) -> Meta | None:
    saved: list[Tensor] = []
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(grad_enabled),
        saved_tensors_hooks(lambda tensor: saved.append(tensor.detach()), lambda _: saved[0]),
        warnings.catch_warnings(action="ignore"),
    ):
        tiny = [_tiny(each) if type(each) is Kind else each for each in arguments]
        result = operators.call_with(func, tiny, names)
    tensors = {index: each for index, each in enumerate(tiny) if isinstance(each, Tensor)}
    if not isinstance(result, Tensor) or result.dtype not in _DTYPES:
        return None
    if result is tiny[0]:
        kind = arguments[0]._replace(requires_grad=result.requires_grad)
        if not version(result):
            return Meta(kind, returns_input=True)
    else:
        first = next(iter(tensors.values()))
        if result.shape[:-1] != _shrunken(shape)[:-1] or result.device != first.device:
            return None
        order = _order(result.shape, result.stride())
        shape = (*shape[:-1], result.shape[-1])
        kind = Kind(result.dtype, shape, _dense(shape, order), result.requires_grad, result.device)
    places = {each.untyped_storage(): index for index, each in tensors.items()}
    places[result.untyped_storage()] = -1
    found = [places.get(each.untyped_storage()) for each in saved]
    others = {
        each.untyped_storage(): each for each, i in zip(saved, found, strict=True) if i is None
    }
    size = max(each.numel() for each in tensors.values())
    return Meta(
        kind,
        inplace=result is tiny[0],
        saves=tuple({index for index in found if index is not None and index >= 0}),
        saves_output=-1 in found,
        saves_bytes=sum(each.itemsize for each in others.values() if each.numel() >= size),
    )


def _tiny(kind: Kind) -> Tensor:
    """It has the same order of dimensions and the same gaps. Being no leaf, it may be written."""
    shape = _shrunken(kind.shape)
    strides, step, dense_step = [0] * len(shape), 1, 1
    for dim in _order(kind.shape, kind.strides):
        if kind.strides[dim]:
            has_gap = kind.strides[dim] != dense_step and kind.shape[dim] > 1
            strides[dim] = 2 * step if has_gap else step
            if kind.shape[dim] > 1:
                step, dense_step = strides[dim] * shape[dim], kind.strides[dim] * kind.shape[dim]
    ones = torch.ones(step, dtype=kind.dtype, device=kind.device)
    return ones.requires_grad_(kind.requires_grad).clone().as_strided(shape, strides)


def _shrunken(shape: Sequence[int]) -> tuple[int, ...]:
    """A norm checks the last length against its arguments, so that one stays."""
    return (*[min(length, 2) for length in shape[:-1]], *shape[-1:])


def _order(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The dimensions, from the innermost in memory."""
    return sorted(range(len(shape)), key=lambda dim: (strides[dim], shape[dim] > 1, -dim))


def _dense(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dim in order:
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)
