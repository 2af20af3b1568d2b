"""Whether a kernel may touch these tensors now. torch's private names are kept to this file."""

import functools
from typing import Any

import torch
from torch import _C, Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from nonlin.kernels import cpu

_Key = _C.DispatchKey
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_DTYPES = frozenset({torch.float32, torch.bfloat16, torch.float16})

_keys_of = _C._dispatch_keys
_dispatch_modes = _C._len_torch_dispatch_stack
_function_modes = _C._is_torch_function_mode_enabled
_jit_is_tracing = _C._is_tracing
transforms_are_active = _C._are_functorch_transforms_active
enable_forward_mode = functools.partial(forward_ad._set_fwd_grad_enabled, True)


def uses_kernel(*values: Any) -> bool:
    """Whether these tensors and floats go to a kernel, and not through torch's operations.

    A kernel reads memory behind torch's back, so nothing may be tracing or transforming the
    call, and each tensor has to be exactly what its memory says.
    """
    if is_compiling() or _dispatch_modes() or transforms_are_active() or _jit_is_tracing():
        return False
    if forward_ad._current_level >= 0 or (_function_modes() and _traces_before_dispatch()):
        return False
    for value in values:
        if type(value) is not float and not (
            type(value) in _PLAIN_TYPES
            and value.dtype in _DTYPES
            and _SERVED[_keys_of(value).raw_repr()]
            and value.untyped_storage().data_ptr()
        ):
            return False
    return True


def _traces_before_dispatch() -> bool:
    return _C._dispatch_tls_is_dispatch_key_included(_Key.PreDispatch)


class _Served(dict[int, bool]):
    """For each set of dispatch keys, whether it is a plain tensor's on a device with kernels."""

    def __missing__(self, keys: int) -> bool:
        inference = _C.DispatchKeySet(_Key.CPU).add(_Key.AutocastCPU)
        ordinary = inference.add(_Key.ADInplaceOrView).add(_Key.AutogradCPU)
        self[keys] = keys in (inference.raw_repr(), ordinary.raw_repr()) and bool(cpu.host())
        return self[keys]


_SERVED = _Served()


def forward_mode_is_active() -> bool:
    return forward_ad._current_level >= 0


def refuses_functions() -> bool:
    """Whether something is at work that cannot pass through an `autograd.Function`."""
    transforms = _C._functorch.get_interpreter_stack() or []
    functionalize = _C._functorch.TransformType.Functionalize
    return _jit_is_tracing() or any(each.key() == functionalize for each in transforms)


def is_surely_writable(tensor: Tensor) -> bool:
    """Whether torch would let an in-place operation change the tensor, and record that."""
    if tensor.is_inference():
        return torch.is_inference_mode_enabled()
    if not tensor.is_contiguous() and 0 in tensor.stride():
        return False
    if not torch.is_grad_enabled() or not tensor.requires_grad:
        return True
    if tensor._base is None:
        return not tensor.is_leaf
    is_ordinary_view = _C._autograd._get_creation_meta(tensor) == _C._autograd.CreationMeta.DEFAULT
    return is_ordinary_view and not tensor._base.is_leaf
