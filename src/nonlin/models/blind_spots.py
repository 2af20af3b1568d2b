"""The parts of torch that take tensors without a `TorchFunctionMode` seeing it.

Each is wrapped once, so that it gets real tensors. With no mode open, the wrappers do nothing.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from nonlin.models import internals
from nonlin.models.deferred import computed
from nonlin.models.mode import current_mode
from nonlin.ops import guard


def cover() -> None:
    _cover_autograd()
    if (
        "torch._dynamo" in sys.modules
    ):  # Its import takes a second, and nothing is compiled without.
        _cover_compiler()


@functools.cache
def _cover_autograd() -> None:
    internals.intercept_functions(_apply_function)
    internals.before_checkpoint_inputs(_flush)


@functools.cache
def _cover_compiler() -> None:
    internals.before_compiled_code(_flush)


def _flush() -> None:
    if mode := current_mode():
        mode.flush()


@internals.never_compiled(with_callees=False)
def _apply_function(apply: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if internals.compile_callback() is not None:
        return apply(*args, **kwargs)
    if (mode := current_mode()) is None:
        return apply(*map(computed, args), **kwargs)
    if guard.saved_tensor_hooks():  # Their own calls must not set off others that save.
        mode.flush()
    return mode.run(functools.partial(mode.run_function, apply), args, kwargs)
