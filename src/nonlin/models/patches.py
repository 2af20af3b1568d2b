"""Wrapping and stepping around the parts of torch that no public hook reaches."""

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
# Otherwise it is a Python method, which ends in a call of `super().apply`.
_APPLY_IS_BUILTIN = not isinstance(vars(torch.autograd.Function)["apply"], classmethod)


def has_one_user(storage: torch.UntypedStorage) -> bool:
    """Whether only one tensor has it. The Python object counts too."""
    return internals.storage_use_count(storage._cdata) <= 2


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks) or tensor.retains_grad


def is_inside_function() -> bool:
    """Whether this is the forward of an `autograd.Function`, such as a reentrant checkpoint."""
    return not (internals.is_forward_grad_enabled() or torch.is_inference_mode_enabled())


def replace_mode(old: object, new: object) -> None:
    """Either may be None. `new` sees a call last, after the user's modes have had their say."""
    count = internals.function_mode_count()
    modes = [internals.pop_function_mode() for _ in range(count)][::-1]
    modes = [mode for mode in modes if mode is not old]
    if new is not None:  # torch.device insists on the bottom of the stack.
        modes.insert(sum(isinstance(mode, internals.DeviceContext) for mode in modes[:1]), new)
    for mode in modes:
        internals.push_function_mode(mode)


def intercept_functions(intercept: Callable[..., Any]) -> None:
    """Send each `autograd.Function` through `intercept(apply, args, kwargs)`. No mode sees them."""

    def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        return intercept(MethodType(_apply_in_cpp, cls), args, kwargs)

    never_compiled(with_callees=False)(apply)
    internals.SingleLevelFunction.apply = classmethod(apply)
    if _APPLY_IS_BUILTIN:
        torch.autograd.Function.apply = classmethod(apply)


def intercept_bound_functions(before: Callable[[], None], around: Callable[..., Any]) -> None:
    """For `op = Function.apply`, bound before `intercept_functions`, where that is a C++ method.

    Only its reads of the class's attributes show such a call. It reads `setup_context` before it
    looks at its inputs, which calls `before()`. It reads `_backward_cls` and then the `forward`
    that it runs, which becomes `around(forward, *args, **kwargs)`.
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

    # With a `__getattribute__` in their place, `torch.compile` would refuse to trace `op`.
    for name in guard.WATCHED_ATTRIBUTES if _APPLY_IS_BUILTIN else ():
        setter, deleter = (functools.partial(write, each, name) for each in (setattr, delattr))
        setattr(FunctionMeta, name, property(functools.partial(read, name), setter, deleter))


@never_compiled(with_callees=False)
def _apply_in_cpp(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    return super(internals.SingleLevelFunction, cls).apply(*args, **kwargs)


def before_unseen_calls(callback: Callable[[], None]) -> None:
    """Call this before TorchScript runs, and before a checkpoint saves an input."""

    def wrap(place: object, name: str) -> None:
        if original := getattr(place, name, None):  # Older checkpoints use a Function.

            @functools.wraps(original)
            def after_callback(*args: Any, **kwargs: Any) -> Any:
                callback()
                return original(*args, **kwargs)

            setattr(place, name, never_compiled(with_callees=False)(after_callback))

    wrap(checkpoint, "_make_saved_tensor")
    wrap(torch.ScriptFunction, "__call__")
    wrap(torch.ScriptMethod, "__call__")


def before_compiled_code(callback: Callable[[], None]) -> None:
    """Call this whenever a function that `torch.compile` has wrapped is entered."""
    if (choose := internals.optional(internals.CHOOSE_COMPILER)) is None:
        return

    def after_callback(compiler: Any) -> Any:
        if compiler is not None:
            callback()
        return choose(compiler)

    choose.__globals__[choose.__name__] = never_compiled(with_callees=True)(after_callback)


def wrap_current_backend(wrapper: Callable[..., Any]) -> None:
    """The graph that Dynamo is tracing goes to `wrapper(backend, graph, inputs)`, once."""
    if (output := internals.current_compiler_output()) is None:
        return
    backend = output.compiler_fn
    # An exported or precompiled graph has to stand alone.
    if not (output.export or output.package or hasattr(backend, "is_nonlins")):
        output.compiler_fn = functools.partial(wrapper, backend)
        vars(output.compiler_fn).update(is_nonlins=True, __name__=getattr(backend, "__name__", ""))


def forget_compiled_graphs() -> None:
    if internals.is_compiler_loaded() and (reset := internals.optional(internals.RESET_GRAPHS)):
        reset()


def is_fake(value: object) -> TypeGuard[Tensor]:
    """Whether it stands for a plain tensor in a trace, and not for a subclass or a transform's."""
    return type(value) is internals.FakeTensor


def size_hint(length: int | torch.SymInt) -> int:
    """One graph serves all values of a dynamic length, so it counts as long. One that depends on
    data counts as zero."""
    if (fixed := length if isinstance(length, int) else length.node.maybe_as_int()) is not None:
        return fixed
    hint = length.node.hint  # type: ignore[union-attr]
    return 0 if hint is None else max(int(hint), _DYNAMIC_LENGTH)


@contextmanager
def only_saved_tensor_hooks(hooks: guard.Hooks | None) -> Iterator[None]:
    """For the body, these take the place of all that are active."""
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
    """No dispatch mode or `torch.func` transform sees the body."""
    with internals.without_dispatch_modes(), internals.without_transform_stack():
        yield
