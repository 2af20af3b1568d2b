"""What a call would return and save for backward, found by running it on tiny tensors.

So dtypes, strides and errors are torch's own, also under autocast. The result depends only on the
function and on the metadata of its arguments.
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
# A torch operation made of only these primitives is already memory-bound.
_CHEAP = SELECTIONS | {"add", "sub", "mul", "div", "sign", "floor", "round", "with_slopes"}


class TensorSpec(NamedTuple):
    """A tensor's metadata."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    requires_grad: bool
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorSpec":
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
        return self.strides == _dense_strides(self.shape, range(len(self.shape))[::-1])


@dataclass(eq=False)
class Meta:
    """What is known about a call before it runs."""

    result: TensorSpec
    # The call's expression graph over `operators.argument`, or None if it is not a formula.
    node: Node | None = None
    # The indices of the arguments that `node` has variables for.
    variables: tuple[int, ...] = ()
    returns_input: bool = False
    inplace: bool = False
    # Whether the result is large enough for a kernel, and has a dtype that kernels write.
    has_kernel: bool = False
    # Whether the call is `F.linear`.
    is_projection: bool = False
    reduces: bool = False
    # Whether it is compute-bound, like exp, and not memory-bound, like add.
    is_costly: bool = False
    is_cast: bool = False
    # Whether it may combine two large tensors in one kernel: a product, or one of nonlin's calls.
    is_gate: bool = False
    is_random: bool = False
    is_discontinuous: bool = False
    # What torch saves for backward: these arguments, the output, and other bytes per element.
    saves: tuple[int, ...] = ()
    saves_output: bool = False
    saves_bytes: int = 0
    # `offset` is a view's storage offset from its input. It is None for a copy, as from `reshape`.
    is_view: bool = False
    offset: int | None = None

    @classmethod
    def of_view(cls, result: TensorSpec, offset: int | None) -> "Meta":
        return cls(result, operators.argument(0), (0,), is_view=True, offset=offset)


def find_meta(
    func: Any,
    arguments: Sequence[Any],
    names: Sequence[str],
    grad_enabled: bool,
    has_deferred_input: bool,
) -> Meta | None:
    """The call's Meta, or None if it must run at once. Each tensor is given as a TensorSpec."""
    specs = {index: each for index, each in enumerate(arguments) if type(each) is TensorSpec}
    if len({spec.device for spec in specs.values()}) != 1:
        return None
    if type(func) is operators.SeededDropout:
        result = specs[0]._replace(requires_grad=grad_enabled and specs[0].requires_grad)
        node = operators.argument(0)
        return Meta(result, node, (0,), inplace=func.inplace, is_random=True, saves_bytes=1)
    try:
        if func is F.linear:
            return _projection(arguments, names, grad_enabled, has_deferred_input)
        return _formula(func, arguments, names, specs, grad_enabled, has_deferred_input)
    except (FormulaError, TypeError, ValueError, RuntimeError, IndexError, AttributeError):
        return None  # torch runs the real call, and raises if it is invalid.


def is_constant(number: float) -> bool:
    """Whether a number is compiled into the kernel.

    Rewrites need to see numbers such as 1 and 0.5. Other numbers are kernel arguments, so they can
    change without a recompilation.
    """
    return number in _CONSTANTS and (number != 0 or math.copysign(1, number) > 0)


def _is_large(spec: TensorSpec, grad_enabled: bool) -> bool:
    return spec.numel >= thresholds.on(spec.device.type == "cpu", thresholds.deferred(grad_enabled))


def _formula(
    func: Any,
    arguments: Sequence[Any],
    names: Sequence[str],
    specs: dict[int, TensorSpec],
    grad_enabled: bool,
    has_deferred_input: bool,
) -> Meta | None:
    is_gate = func in operators.PRODUCTS or type(func) is DispatchCache
    largest = max(specs.values(), key=lambda spec: spec.numel)
    shape = np.broadcast_shapes(*[spec.shape for spec in specs.values()])
    # nonlin's own modules choose a vector's dimension from its shape, so such calls run at once.
    has_vector = any(spec.numel > 1 and spec.shape != shape for spec in specs.values())
    if shape != largest.shape or not shape or (has_vector and type(func) is DispatchCache):
        return None
    # A sum of two real tensors does not start a formula, nor does a product with a broadcast table.
    matrices = [
        e for e in specs.values() if not (e.is_vector or _is_statistic(e, shape, grad_enabled))
    ]
    is_join = len(matrices) > 1 and not (is_gate and matrices[0].shape == matrices[1].shape)
    is_join = is_join and func is not operators.normalised
    # A small call may still join a kernel: as a row statistic, a residual or a saved tensor.
    may_be_small = has_deferred_input and (grad_enabled or is_join or shape[-1] == 1)
    if (is_join and not has_deferred_input) or not (
        may_be_small or _is_large(largest, grad_enabled)
    ):
        return None

    varying = [i for i, each in enumerate(arguments) if i in specs or _is_varying(each)]
    given = [tuple(each) if isinstance(each, list) else each for each in arguments]
    for index in varying:
        given[index] = operators.argument(index)
    is_cast = func in operators.CASTS or func is Tensor.contiguous
    node: Any = given[0] if is_cast else operators.graph_of(func, given, names, _tiny(largest))

    meta = _probe(func, arguments, names, grad_enabled, shape)
    if meta is None or meta.returns_input:
        return meta
    if is_cast:
        if meta.result.dtype in (largest.dtype, torch.bool) or len(specs) > 1:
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
        is_discontinuous=operators.is_discontinuous(func, nodes),
    )


def _is_statistic(spec: TensorSpec, shape: tuple[int, ...], grad_enabled: bool) -> bool:
    """For images: whether it has a value per pixel (a norm) or per sample and channel (a gate)."""
    if not (grad_enabled and spec.requires_grad and len(shape) == 4 and spec.shape != shape):
        return False
    return spec.shape in ((shape[0], 1, *shape[2:]), (*shape[:2], 1, 1))


def _is_varying(argument: Any) -> bool:
    return (type(argument) is int or isinstance(argument, float)) and not is_constant(argument)


def _is_cheap(node: Node) -> bool:
    return (
        not node.args or node.op in _CHEAP or (node.op == "pow" and node.args[1].number in (2, 3))
    )


def _projection(
    arguments: Sequence[Any], names: Sequence[str], grad_enabled: bool, has_deferred_input: bool
) -> Meta | None:
    x, weight, bias = operators.call_with(
        lambda input, weight, bias=None: (input, weight, bias), arguments, names
    )
    if len(x.shape) < 2 or x.strides[-1] != 1 or weight.shape[1:] != x.shape[-1:]:
        return None
    if names not in ((), ("bias",)) or (bias is not None and bias.shape != weight.shape[:1]):
        return None
    small = [
        spec and spec._replace(shape=(2,) * n, strides=(2, 1)[-n:])
        for spec, n in ((x, 2), (weight, 2), (bias, 1))
    ]
    meta = _probe(F.linear, small, (), grad_enabled, (2, 2))
    shape = (*x.shape[:-1], weight.shape[0])
    strides = _dense_strides(shape, range(len(shape))[::-1])
    result = meta and meta.result._replace(shape=shape, strides=strides)
    return (
        Meta(result, is_projection=True)
        if result and (has_deferred_input or _is_large(result, grad_enabled))
        else None
    )


def _probe(
    func: Callable[..., Any],
    arguments: Sequence[Any],
    names: Sequence[str],
    grad_enabled: bool,
    shape: tuple[int, ...],
) -> Meta | None:
    """Run the call on tiny tensors, and record its result and what it saves."""
    saved: list[Tensor] = []
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(grad_enabled),
        saved_tensors_hooks(lambda tensor: saved.append(tensor.detach()), lambda _: saved[0]),
        warnings.catch_warnings(action="ignore"),
    ):
        tiny = [_tiny(each) if type(each) is TensorSpec else each for each in arguments]
        result = operators.call_with(func, tiny, names)
    tensors = {index: each for index, each in enumerate(tiny) if isinstance(each, Tensor)}
    if not isinstance(result, Tensor) or result.dtype not in _DTYPES:
        return None
    if result is tiny[0]:
        spec = arguments[0]._replace(requires_grad=result.requires_grad)
        if not version(result):
            return Meta(spec, returns_input=True)
    else:
        first = next(iter(tensors.values()))
        if result.shape[:-1] != _tiny_shape(shape)[:-1] or result.device != first.device:
            return None
        order = _dim_order(result.shape, result.stride())
        shape = (*shape[:-1], result.shape[-1])
        spec = TensorSpec(
            result.dtype, shape, _dense_strides(shape, order), result.requires_grad, result.device
        )
    places = {each.untyped_storage(): index for index, each in tensors.items()}
    places[result.untyped_storage()] = -1
    found = [places.get(each.untyped_storage()) for each in saved]
    others = {
        each.untyped_storage(): each for each, i in zip(saved, found, strict=True) if i is None
    }
    size = max(each.numel() for each in tensors.values())
    return Meta(
        spec,
        inplace=result is tiny[0],
        saves=tuple({index for index in found if index is not None and index >= 0}),
        saves_output=-1 in found,
        saves_bytes=sum(each.itemsize for each in others.values() if each.numel() >= size),
    )


def _tiny(spec: TensorSpec) -> Tensor:
    """A tiny tensor with the same dimension order and gaps. It is not a leaf, so it is writable."""
    shape = _tiny_shape(spec.shape)
    strides, step, dense_step = [0] * len(shape), 1, 1
    for dim in _dim_order(spec.shape, spec.strides):
        if spec.strides[dim]:
            has_gap = spec.strides[dim] != dense_step and spec.shape[dim] > 1
            strides[dim] = 2 * step if has_gap else step
            if spec.shape[dim] > 1:
                step, dense_step = strides[dim] * shape[dim], spec.strides[dim] * spec.shape[dim]
    ones = torch.ones(step, dtype=spec.dtype, device=spec.device)
    return ones.requires_grad_(spec.requires_grad).clone().as_strided(shape, strides)


def _tiny_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """The last dimension keeps its size, because a norm checks it against its arguments."""
    return (*[min(length, 2) for length in shape[:-1]], *shape[-1:])


def _dim_order(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The dimensions, starting with the innermost in memory."""
    return sorted(range(len(shape)), key=lambda dim: (strides[dim], shape[dim] > 1, -dim))


def _dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dim in order:
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)
