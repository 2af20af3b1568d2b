"""Patches and helpers for the parts of torch that have no public hook."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.autograd.function import FunctionMeta
from torch.utils import checkpoint

from nonlin import internals
from nonlin.ops import guard
from nonlin.ops.guard import never_compiled

_DYNAMIC_LENGTH = 2048
# If not, `Function.apply` is a Python method that ends in a call of `super().apply`.
_APPLY_IS_BUILTIN = not isinstance(vars(torch.autograd.Function)["apply"], classmethod)


def has_one_user(storage: torch.UntypedStorage) -> bool:
    """Whether only one tensor uses the storage. The count includes the Python storage object."""
    return internals.storage_use_count(storage._cdata) <= 2


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks) or tensor.retains_grad


def is_inside_function() -> bool:
    """Whether this is the forward of an `autograd.Function`, such as a reentrant checkpoint."""
    return not (internals.is_forward_grad_enabled() or torch.is_inference_mode_enabled())


def replace_mode(old: object, new: object) -> None:
    """Replace a function mode. Either may be None. `new` sees each call after the user's modes."""
    count = internals.function_mode_count()
    modes = [internals.pop_function_mode() for _ in range(count)][::-1]
    modes = [mode for mode in modes if mode is not old]
    if new is not None:  # torch.device's mode must stay at the bottom of the stack.
        modes.insert(sum(isinstance(mode, internals.DeviceContext) for mode in modes[:1]), new)
    for mode in modes:
        internals.push_function_mode(mode)


def intercept_functions(intercept: Callable[..., Any]) -> None:
    """Route every `autograd.Function.apply` through `intercept(apply, args, kwargs)`."""

    def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        return intercept(MethodType(_apply_in_cpp, cls), args, kwargs)

    never_compiled(with_callees=False)(apply)
    internals.SingleLevelFunction.apply = classmethod(apply)
    if _APPLY_IS_BUILTIN:
        torch.autograd.Function.apply = classmethod(apply)


def intercept_bound_functions(before: Callable[[], None], around: Callable[..., Any]) -> None:
    """Intercept an `op = Function.apply` that was bound to the C++ method before our patch.

    Such a call is visible only through the class attributes that it reads. It reads `setup_context`
    before it looks at its inputs, and that read calls `before()`. It then reads `_backward_cls` and
    `forward`, and gets `around(forward, *args, **kwargs)` in place of `forward`.
    """
    starting = threading.local()

    @never_compiled(with_callees=False)
    def read(name: str, cls: type) -> Any:
        for base in cls.__mro__:
            if name in vars(base):
                value = vars(base)[name]
                break
        value = value.__get__(None, cls) if hasattr(type(value), "__get__") else value
        if name == "forward":
            is_starting = vars(starting).pop("cls", None) is cls
            return functools.partial(around, value) if is_starting else value
        caller = sys._getframe().f_back
        if caller is None or caller.f_code is not _apply_in_cpp.__code__:
            if name == "setup_context":
                before()
            else:
                starting.cls = cls
        return value

    def write(change: Callable[..., None], name: str, cls: Any, *value: Any) -> None:
        metaclass, cls.__class__ = type(cls), guard.Unwatched
        try:
            change(cls, name, *value)
        finally:
            cls.__class__ = metaclass

    # These are properties because `torch.compile` would not trace `op` with a `__getattribute__`.
    for name in guard.WATCHED_ATTRIBUTES if _APPLY_IS_BUILTIN else ():
        setter, deleter = (functools.partial(write, each, name) for each in (setattr, delattr))
        setattr(FunctionMeta, name, property(functools.partial(read, name), setter, deleter))


@never_compiled(with_callees=False)
def _apply_in_cpp(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    return super(internals.SingleLevelFunction, cls).apply(*args, **kwargs)


def before_unseen_calls(callback: Callable[[], None]) -> None:
    """Call `callback` before TorchScript runs, and before a checkpoint saves an input."""

    def wrap(place: object, name: str) -> None:
        # In older torch, checkpoints save their inputs through a Function.
        if original := getattr(place, name, None):

            @functools.wraps(original)
            def after_callback(*args: Any, **kwargs: Any) -> Any:
                callback()
                return original(*args, **kwargs)

            setattr(place, name, never_compiled(with_callees=False)(after_callback))

    wrap(checkpoint, "_make_saved_tensor")
    wrap(torch.ScriptFunction, "__call__")
    wrap(torch.ScriptMethod, "__call__")


def before_compiled_code(callback: Callable[[], None]) -> None:
    """Call `callback` whenever a function that `torch.compile` has wrapped is entered."""
    if (choose := internals.optional(internals.CHOOSE_COMPILER)) is None:
        return

    def after_callback(compiler: Any) -> Any:
        if compiler is not None:
            callback()
        return choose(compiler)

    choose.__globals__[choose.__name__] = never_compiled(with_callees=True)(after_callback)


def wrap_current_backend(wrapper: Callable[..., Any]) -> None:
    """Send the graph that Dynamo is tracing to `wrapper(backend, graph, inputs)`, once."""
    if (output := internals.current_compiler_output()) is None:
        return
    backend = output.compiler_fn
    # An exported or precompiled graph must run without nonlin.
    if not (output.export or output.package or hasattr(backend, "is_nonlins")):
        output.compiler_fn = functools.partial(wrapper, backend)
        vars(output.compiler_fn).update(is_nonlins=True, __name__=getattr(backend, "__name__", ""))


def forget_compiled_graphs() -> None:
    if internals.is_compiler_loaded() and (reset := internals.optional(internals.RESET_GRAPHS)):
        reset()


def is_fake(value: object) -> TypeGuard[Tensor]:
    """Whether the value is a FakeTensor for a plain tensor, not for a subclass or a transform's."""
    return type(value) is internals.FakeTensor


def size_hint(length: int | torch.SymInt) -> int:
    """A size to compare with thresholds.

    A dynamic size counts as large, since one graph serves all its values. A data-dependent size
    counts as zero.
    """
    if (fixed := length if isinstance(length, int) else length.node.maybe_as_int()) is not None:
        return fixed
    hint = length.node.hint  # type: ignore[union-attr]
    return 0 if hint is None else max(int(hint), _DYNAMIC_LENGTH)


@contextmanager
def only_saved_tensor_hooks(hooks: guard.Hooks | None) -> Iterator[None]:
    """Run the body with these saved-tensor hooks in place of all active ones."""
    hidden = []
    while top := guard.saved_tensor_hooks():
        hidden.append(top)
        internals.pop_saved_tensor_hooks()
    if hooks:
        internals.push_saved_tensor_hooks(*hooks)
    try:
        yield
    finally:
        if hooks:
            internals.pop_saved_tensor_hooks()
        for each in reversed(hidden):
            internals.push_saved_tensor_hooks(*each)


@contextmanager
def untraced() -> Iterator[None]:
    """Run the body with dispatch modes and `torch.func` transforms turned off."""
    with internals.without_dispatch_modes(), internals.without_transform_stack():
        yield
