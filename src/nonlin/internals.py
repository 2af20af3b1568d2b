"""The private torch names that nonlin needs, and a self-test of them.

Any release of torch may drop or change one. If that happens, nonlin warns once, no kernel runs and
`accelerate` does nothing: every result comes from torch's own operations.
"""

import functools
import os
import pkgutil
import sys
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

# Every name that was looked up, and the ones that this version of torch lacks.
NAMES: list[str] = []
_missing: list[str] = []


def _find(path: str, default: Any = None) -> Any:
    """Look up `module:attribute`. A name that the fallback uses needs a `default`."""
    NAMES.append(path)
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        _missing.append(path.replace(":", "."))
        return default or functools.partial(_raise_missing, _missing[-1])


def _raise_missing(name: str, *args: Any, **kwargs: Any) -> None:
    raise RuntimeError(f"This part of nonlin needs {name}, which torch {torch.__version__} lacks.")


def _return_false(*args: Any) -> bool:
    return False


def _return_none(*args: Any) -> None:
    return None


def _map_builtin_containers(types: Any, function: Callable[[Any], Any], tree: Any) -> Any:
    visit = functools.partial(_map_builtin_containers, types, function)
    if type(tree) in (list, tuple):
        return type(tree)(map(visit, tree))
    if type(tree) is dict:
        return {key: visit(value) for key, value in tree.items()}
    return function(tree) if isinstance(tree, types) else tree


def _leaves_of_builtin_containers(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    _map_builtin_containers(object, leaves.append, tree)
    return leaves


# Detecting modes, tracers and transforms.
dispatch_mode_count = _find("torch:_C._len_torch_dispatch_stack")
function_modes_are_enabled = _find("torch:_C._is_torch_function_mode_enabled", _return_false)
function_mode_count = _find("torch:_C._len_torch_function_stack", int)
function_mode_at = _find("torch:_C._get_function_stack_at")
is_jit_tracing = _find("torch:_C._is_tracing", _return_false)
transforms_are_active = _find("torch:_C._are_functorch_transforms_active", _return_false)
transform_stack = _find("torch:_C._functorch.get_interpreter_stack", _return_none)
is_key_included = _find("torch:_C._dispatch_tls_is_dispatch_key_included")
is_any_autocast_enabled = _find("torch:_C._is_any_autocast_enabled")
is_forward_grad_enabled = _find("torch:_C._is_fwd_grad_enabled", lambda: True)
set_forward_grad_enabled = _find("torch.autograd.forward_ad:_set_fwd_grad_enabled", nullcontext)
FakeTensor = _find("torch._subclasses:FakeTensor")

# Disabling or bypassing modes and transforms.
without_transforms = _find("torch:_C._DisableFuncTorch")
without_dispatch = _find("torch:_C._DisableTorchDispatch")
without_dispatch_modes = _find("torch.utils._python_dispatch:_disable_current_modes")
without_transform_stack = _find("torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack")
without_torch_function = _find("torch:_C.DisableTorchFunction", nullcontext)
with_torch_function = _find("torch:_C._EnableTorchFunction", nullcontext)
without_subclasses = _find("torch:_C.DisableTorchFunctionSubclass", nullcontext)
pop_function_mode = _find("torch:_C._pop_torch_function_stack")
push_function_mode = _find("torch:_C._push_on_torch_function_stack")
DeviceContext = _find("torch.utils._device:DeviceContext")

# Tensors.
DispatchKey, DispatchKeySet = _find("torch:_C.DispatchKey"), _find("torch:_C.DispatchKeySet")
dispatch_keys = _find("torch:_C._dispatch_keys")
TensorGuards = _find("torch:_C._dynamo.guards.TensorGuards")
# Inductor's allocator. It takes half the time of torch.empty_like.
empty_strided_cpu = _find("torch:_C._dynamo.guards._empty_strided_cpu")
# Takes a tensor, a shape, strides and an offset to add to the tensor's own.
raw_view = _find("torch:_C._dynamo.guards._reinterpret_tensor")
data_address = _find("torch:_C._data_address")
# False for sparse tensors, and for those that `torch.func` has wrapped.
has_storage = _find("torch:_C._has_storage", _return_false)
storage_use_count = _find("torch:_C._storage_Use_Count")
# Takes the tensors that have been changed in place.
bump_version = _find("torch:_C._increment_version")
# Takes a class, a shape, strides, a dtype and a device, and allocates no memory.
wrapper_tensor = _find("torch:Tensor._make_wrapper_subclass")
# Swaps the data and the autograd history of two tensor objects.
swap_contents = _find("torch:_C._swap_tensor_impl")
# A copy that shares the tensor's memory until either is written.
lazy_clone = _find("torch:Tensor._lazy_clone")
# Makes C++ code that asks for a tensor's address raise.
forbid_address = _find("torch:_C._set_throw_on_mutable_data_ptr")
tree_leaves = _find("torch.utils._pytree:tree_leaves", _leaves_of_builtin_containers)
tree_map_only = _find("torch.utils._pytree:tree_map_only", _map_builtin_containers)

# Autograd.
FunctionBase = _find("torch:_C._FunctionBase")
SingleLevelFunction = _find("torch.autograd.function:_SingleLevelFunction")
# The sequence number of this thread's next autograd node.
next_sequence_nr = _find("torch:_C._autograd._get_sequence_nr", int)
creation_meta = _find("torch:_C._autograd._get_creation_meta", _return_none)
set_creation_meta = _find("torch:_C._autograd._set_creation_meta")
ORDINARY_VIEW = _find("torch:_C._autograd.CreationMeta.DEFAULT")
top_saved_tensor_hooks = _find("torch:_C._autograd._top_saved_tensors_default_hooks", _return_none)
pop_saved_tensor_hooks = _find("torch:_C._autograd._pop_saved_tensors_default_hooks")
push_saved_tensor_hooks = _find("torch:_C._autograd._push_saved_tensors_default_hooks")
allows_saved_tensor_hooks = _find("torch:_C._autograd._saved_tensors_hooks_is_enabled")
# From inside a hook, queues a callback for the end of this backward pass, as DDP does.
queue_callback = _find("torch.autograd:Variable._execution_engine.queue_callback")
# Whether the running backward pass has `retain_graph`.
keeps_graph = _find("torch:_C._autograd._get_current_graph_task_keep_graph")
# False in a backward pass that is given its inputs, as that of `torch.autograd.grad` is.
is_full_backward = _find("torch.autograd:_is_checkpoint_valid")

# Operators.
grouped_mm = _find("torch:_grouped_mm")
# A view that autograd does not track as a view.
unsafe_view = _find("torch:ops.aten._unsafe_view")
# Unlike softmax, it gives zeros for a row that is masked out entirely.
safe_softmax = _find("torch:ops.aten._safe_softmax")

# torch.compile.
_FRAMES = "torch:_C._dynamo.eval_frame"
# Not None while a function that `torch.compile` has wrapped is running.
compile_callback = _find(f"{_FRAMES}.get_eval_frame_callback", _return_none)
set_code_strategy = _find(f"{_FRAMES}.set_code_exec_strategy")
FrameStrategy, FrameAction = (
    _find(f"{_FRAMES}._FrameExecStrategy"),
    _find(f"{_FRAMES}._FrameAction"),
)
# The calls by which a compiled graph changes these settings.
set_grad_enabled = _find("torch:_C._set_grad_enabled")
enter_autocast = _find("torch.amp:_enter_autocast")
exit_autocast = _find("torch.amp:_exit_autocast")

# Only checked here. They vary or belong to an object, so they are read where they are used.
_find("torch.autograd.forward_ad:_current_level")
_find("torch.nn:Module._call_impl")
_find("torch.autograd:Function._backward_cls")
_find("torch:UntypedStorage._cdata")
for _name in ("_version", "_base", "_backward_hooks"):
    _find(f"torch:Tensor.{_name}")
for _name in ("_sequence_nr", "_raw_saved_tensors", "_input_metadata"):
    _find(f"torch:_C._FunctionBase.{_name}")
for _name in ("forward", "forward_pre", "backward", "backward_pre"):
    _find(f"torch.nn.modules.module:_global_{_name}_hooks")


# Dynamo functions, for `optional`. Importing Dynamo takes a second.
CHOOSE_COMPILER = "torch._dynamo.eval_frame:_callback_from_stance"
RESET_GRAPHS = "torch._dynamo:reset_code_caches"


def is_compiler_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def optional(path: str) -> Any:
    """Look up a name that is slow to import or that only one feature needs. None if missing."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return None


@functools.cache
def onednn_linear() -> Any:
    return optional("torch:ops.mkldnn._linear_pointwise")


def onednn_supports(dtype: torch.dtype) -> bool:
    """Whether oneDNN has matrix products of this 16-bit dtype on this processor."""
    name = "bf16" if dtype == torch.bfloat16 else "fp16"
    query = optional(f"torch:ops.mkldnn._is_mkldnn_{name}_supported")
    return bool(torch.backends.mkldnn.is_available() and query and query())


def current_compiler_output() -> Any:
    """The graph that Dynamo is tracing, with its `compiler_fn`."""
    translator = optional("torch._dynamo.symbolic_convert:InstructionTranslator")
    return translator and translator.current_tx().output


def _self_test() -> None:
    """Check that the functions on which a kernel's memory safety depends still behave the same."""
    with without_dispatch(), without_torch_function(), torch.inference_mode(False):
        x = empty_strided_cpu((2, 3), (3, 1), torch.float32)
        part, version = raw_view(x, (3,), (1,), 3), x._version
        matches = TensorGuards(x, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        bump_version([x])
        checks: dict[str, Callable[[], bool]] = {
            "_empty_strided_cpu": lambda: (x.shape, x.stride()) == ((2, 3), (3, 1)),
            "_reinterpret_tensor": lambda: part.data_ptr() == x[1].data_ptr(),
            "_data_address": lambda: data_address(x[1]) == x.data_ptr(),
            "TensorGuards": lambda: matches(x + 1) and not (matches(x[:1]) or matches(x.double())),
            "_increment_version": lambda: x._version > version,
        }
        if failed := [name for name, check in checks.items() if not check()]:
            raise RuntimeError(f"{', '.join(failed)} has changed")


def _is_usable() -> bool:
    if os.environ.get("NONLIN_KERNELS") == "0":
        return False
    try:
        if _missing:
            raise AttributeError(f"it lacks {', '.join(_missing)}")
        _self_test()
    except Exception as error:
        warnings.warn(
            f"nonlin uses torch's own operations, because its kernels cannot run with torch "
            f"{torch.__version__}: {error}. Set NONLIN_KERNELS=0 to choose that and silence this "
            "warning.",
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    return True


KERNELS_ARE_ENABLED = _is_usable()
