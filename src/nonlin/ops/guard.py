"""Checks of whether a kernel can run on given tensors, and accessors for autograd's state."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.autograd.function import FunctionMeta
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn.modules import module as torch_module

from nonlin import internals
from nonlin.internals import (
    dispatch_keys,
    function_modes_are_enabled,
    is_jit_tracing,
    transforms_are_active,
)
from nonlin.kernels.backends import has_kernels
from nonlin.kernels.plain import constant_to_compiler

type Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]

_Key = internals.DispatchKey
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
KERNEL_DTYPES = frozenset({torch.float32, torch.bfloat16, torch.float16})
_LARGEST_ITEM = max(dtype.itemsize for dtype in KERNEL_DTYPES)

# With kernels disabled, report an active dispatch mode, so that every call takes the fallback.
_dispatch_modes = internals.dispatch_mode_count if internals.KERNELS_ARE_ENABLED else lambda: 1
enable_forward_mode = functools.partial(internals.set_forward_grad_enabled, True)
# The innermost active saved-tensor hooks, such as those of checkpointing or offloading.
saved_tensor_hooks: Callable[[], Hooks | None] = functools.partial(
    internals.top_saved_tensor_hooks, False
)


def uses_kernel(*values: Any) -> bool:
    """Whether these tensors and floats dispatch to a kernel, and not to the fallback.

    A kernel reads memory directly and bypasses torch's dispatcher. So nothing may be tracing or
    transforming the call, and each tensor must be a plain strided tensor with storage.
    """
    if is_traced() or is_compiling() or transforms_are_active():
        return False
    if function_modes_are_enabled() and _traces_before_dispatch():
        return False
    is_on_gpu = False
    for value in values:
        if type(value) is float:
            continue
        if not (
            type(value) in _PLAIN_TYPES
            and value.dtype in KERNEL_DTYPES
            and (kind := _DEVICE_TYPES[dispatch_keys(value).raw_repr()])
            and value.untyped_storage().data_ptr()
        ):
            return False
        if kind == "cuda":
            is_on_gpu = True
    return not is_on_gpu or _share_a_device_with_kernels(values)


def uses_operator(*tensors: Tensor | None) -> bool:
    """Whether `torch.compile` is tracing, and a custom operator could run kernels on these."""
    if not is_dynamo_compiling() or is_exporting() or transforms_are_active():
        return False
    given = [each for each in tensors if each is not None]
    for each in given:
        if type(each) not in _PLAIN_TYPES or each.dtype not in KERNEL_DTYPES or each.is_nested:
            return False
        if each.layout != torch.strided or each.device != given[0].device:
            return False
    return not forward_mode_is_active() and _has_kernels(str(given[0].device))


@constant_to_compiler
def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, which torch 2.11's Dynamo treats as always true."""
    return torch.compiler.is_exporting()


@constant_to_compiler
def _has_kernels(device: str) -> bool:
    return internals.KERNELS_ARE_ENABLED and has_kernels(torch.device(device))


def is_plain_weight(tensor: Any) -> bool:
    """Whether kernels support this tensor. It avoids `data_ptr`, which ends a copy-on-write."""
    is_plain = type(tensor) in _PLAIN_TYPES and tensor.dtype in KERNEL_DTYPES
    return is_plain and bool(_DEVICE_TYPES[dispatch_keys(tensor).raw_repr()])


def is_traced() -> bool:
    """Whether a tracer, dispatch mode or forward-mode AD is active. `tensor_guard` misses those."""
    return bool(
        is_dynamo_compiling()
        or _dispatch_modes()
        or is_jit_tracing()
        or forward_ad._current_level >= 0
    )


def _share_a_device_with_kernels(values: Iterable[Any]) -> bool:
    """Mixed devices take the fallback, where torch accepts only a CPU scalar as the exception."""
    devices = {value.device for value in values if type(value) is not float}
    return len(devices) == 1 and has_kernels(devices.pop())


def _traces_before_dispatch() -> bool:
    return internals.is_key_included(_Key.PreDispatch)


def _plain_keys(device: str) -> tuple[int, int]:
    """The dispatch keys of an ordinary tensor, and of one made in inference mode."""
    inference = internals.DispatchKeySet(getattr(_Key, device)).add(
        getattr(_Key, f"Autocast{device}")
    )
    ordinary = inference.add(_Key.ADInplaceOrView).add(getattr(_Key, f"Autograd{device}"))
    return ordinary.raw_repr(), inference.raw_repr()


class _DeviceTypes(dict[int, str | None]):
    """Maps a set of dispatch keys to "cpu" or "cuda" if a kernel may support it, or to None."""

    def __missing__(self, keys: int) -> str | None:
        if keys in _plain_keys("CPU") and has_kernels(torch.device("cpu")):
            self[keys] = "cpu"
        else:
            self[keys] = "cuda" if keys in _plain_keys("CUDA") else None
        return self[keys]


_DEVICE_TYPES = _DeviceTypes()


def tensor_guard(examples: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], bool]:
    """A fast check that other tensors can use the same kernel launch as `examples`.

    It compares types, dispatch keys, dtypes, devices, shapes, strides and requires_grad, and the
    thread's dispatch keys, which reflect autocast and most transforms. It keeps no tensor alive.
    """
    matches = internals.TensorGuards(
        *examples, dynamic_dims_sizes=None, dynamic_dims_strides=None
    ).check

    def check(tensors: Sequence[Tensor]) -> bool:
        for tensor in tensors:
            if tensor.is_nested:  # `matches` would abort.
                return False
        if not matches(*tensors):
            return False
        for tensor in tensors:
            # Once its storage has been freed, a tensor's address is its offset in bytes.
            if tensor.data_ptr() <= _LARGEST_ITEM * tensor.storage_offset():
                return False
        return True

    return check


# `accelerate` may turn these into properties of `FunctionMeta`, to detect a Function's `apply`.
WATCHED_ATTRIBUTES = ("setup_context", "_backward_cls", "forward")
# The metaclass for which they stay ordinary attributes.
Unwatched = type("Unwatched", (FunctionMeta,), dict.fromkeys(WATCHED_ATTRIBUTES))


def never_compiled[Function: Callable[..., Any]](
    with_callees: bool,
) -> Callable[[Function], Function]:
    """A decorator: `torch.compile` starts no graph in this function."""

    def mark(function: Function) -> Function:
        if internals.KERNELS_ARE_ENABLED:
            skip, usual = internals.FrameAction.SKIP, internals.FrameAction.DEFAULT
            strategy = internals.FrameStrategy(skip, skip if with_callees else usual)
            internals.set_code_strategy(function.__code__, strategy)
        return function

    return mark


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """A faster `function.apply`. It skips the Python wrappers for cases `uses_kernel` rules out."""
    if not internals.KERNELS_ARE_ENABLED:
        return function.apply
    # A compiled function may call backward, whose kernels are no part of its graph.
    never_compiled(with_callees=True)(function.backward)
    function._backward_cls.apply = function.backward  # type: ignore[attr-defined]
    function.__class__ = Unwatched  # type: ignore[method-assign]
    return vars(internals.FunctionBase)["apply"].__get__(None, function)


def function_modes() -> list[Any]:
    """The active `TorchFunctionMode`s, outermost first."""
    if not function_modes_are_enabled():
        return []
    return [internals.function_mode_at(i) for i in range(internals.function_mode_count())]


def forward_mode_is_active() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0


def forbids_functions() -> bool:
    """Whether jit tracing or functionalize is active. Neither supports an `autograd.Function`."""
    transforms = internals.transform_stack() or []
    return is_jit_tracing() or any(each.key().name == "Functionalize" for each in transforms)


def is_surely_writable(tensor: Tensor) -> bool:
    """Whether torch would let an in-place operation change the tensor, and record that."""
    if tensor.is_inference():
        return torch.is_inference_mode_enabled()
    if not tensor.requires_grad or not is_grad_enabled():
        return True
    if tensor._base is None:
        return not tensor.is_leaf
    is_ordinary_view = internals.creation_meta(tensor) == internals.ORDINARY_VIEW
    return is_ordinary_view and not tensor._base.is_leaf


def needs_grad(values: Iterable[Any]) -> bool:
    """Whether autograd has to record an operation on these tensors and floats."""
    if is_grad_enabled():
        for value in values:
            if type(value) is not float and value.requires_grad:
                return True
    return False


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling the module runs anything besides its class's forward."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in vars(module)
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def version(tensor: Tensor) -> int:
    """How often the tensor has been changed in place."""
    return tensor._version


def base_of(tensor: Tensor) -> Tensor:
    base = tensor._base
    return tensor if base is None else base


def sequence_nr(node: Any) -> int:
    """The node's sequence number. Each thread numbers autograd nodes in order of creation."""
    return node._sequence_nr()


def output_shape(node: Any) -> Sequence[int]:
    return node._input_metadata[0].shape


def saved_slots(node: Any) -> Sequence[Any]:
    """The `SavedTensor`s of an `autograd.Function`'s node. Their `data` is still packed."""
    return node._raw_saved_tensors


def saved_result(node: Any) -> Any:
    """The `SavedTensor` of a torch operation's output, or None if its node does not save that."""
    return getattr(node, "_raw_saved_result", None)


def has_unpack_hook(slot: Any) -> bool:
    return slot.unpack_hook is not None


@contextmanager
def plain_execution() -> Iterator[None]:
    """Hide the body from autograd, tracers and transforms, as recomputing a saved tensor needs."""
    with torch.no_grad(), internals.without_transforms(), internals.without_dispatch():
        yield
