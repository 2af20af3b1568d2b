"""Wrappers for the parts of torch that take tensors without a `TorchFunctionMode` seeing it.

These are `autograd.Function`, TorchScript, compiled code and a checkpoint saving its inputs. Each
is wrapped once, so that it gets real tensors. With no mode open, the wrappers do nothing.
"""

import functools
from collections.abc import Callable
from typing import Any

from nonlin import internals
from nonlin.models import patches
from nonlin.models.deferred import Deferred, computed
from nonlin.models.mode import compute_for_unseen_code, current_mode
from nonlin.ops import guard
from nonlin.ops.guard import never_compiled


def install() -> None:
    _wrap_autograd()
    if internals.is_compiler_loaded():
        _wrap_compiler()


@functools.cache
def _wrap_autograd() -> None:
    patches.intercept_functions(_apply_function)
    patches.intercept_bound_functions(_before_bound_function, _run_forward)
    patches.before_unseen_calls(compute_for_unseen_code)


@functools.cache
def _wrap_compiler() -> None:
    patches.before_compiled_code(compute_for_unseen_code)


@never_compiled(with_callees=False)
def _before_bound_function() -> None:
    if internals.compile_callback() is None:
        compute_for_unseen_code()


@never_compiled(with_callees=False)
def _run_forward(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if internals.compile_callback() is not None:
        return forward(*args, **kwargs)
    if (mode := current_mode()) is None:
        return forward(*map(computed, args), **kwargs)
    return mode.run_function(forward, *args, **kwargs)


@never_compiled(with_callees=False)
def _apply_function(apply: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if internals.compile_callback() is not None:
        return apply(*args, **kwargs)
    if getattr(apply.__self__, "__name__", "") == "_DDPSink":  # type: ignore[attr-defined]
        # DDP passes all outputs through this. Logits that a fused loss has skipped stay deferred:
        # DDP finds their parameters through the loss.
        skipped = [type(e) is Deferred and e.nonlin_expr.placeholder is not None for e in args]
        found = apply(
            *[
                None if is_skipped else computed(e)
                for e, is_skipped in zip(args, skipped, strict=True)
            ]
        )
        return tuple(e if w else f for e, w, f in zip(args[1:], skipped[1:], found, strict=True))
    if (mode := current_mode()) is None:
        return apply(*map(computed, args), **kwargs)
    # Calls that the hooks make must not trigger pending calls that save tensors.
    if guard.saved_tensor_hooks():
        mode.flush()
    return mode.run(functools.partial(mode.run_function, apply), args, kwargs)
