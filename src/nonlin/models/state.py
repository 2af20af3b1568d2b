"""The thread-local settings that affect a call. A deferred call keeps those it was made with."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from nonlin import internals
from nonlin.models import patches
from nonlin.ops import guard

_DEVICES = ("cpu", "cuda")
_HAS_CUDA = torch.backends.cuda.is_built()
_NO_AUTOCAST = (None,) * len(_DEVICES)


class State(NamedTuple):
    grad_enabled: bool
    inference_mode: bool
    autocast: tuple[torch.dtype | None, ...]
    hooks: guard.Hooks | None
    stream: torch.Stream | None
    is_traced: bool

    @property
    def grad_mode(self) -> tuple[bool, bool]:
        return self.grad_enabled, self.inference_mode

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Run the body with these settings in place of the current ones."""
        with ExitStack() as stack:
            stack.enter_context(patches.untraced())
            stack.enter_context(torch.inference_mode(self.inference_mode))
            stack.enter_context(torch.set_grad_enabled(self.grad_enabled))
            stack.enter_context(self.autocasting())
            stack.enter_context(patches.only_saved_tensor_hooks(self.hooks))
            if self.stream is not None and self.stream != torch.accelerator.current_stream():
                # Any synchronisation in user code ran before this work was queued, so repeat it.
                stack.callback(torch.accelerator.current_stream().wait_stream, self.stream)
                stack.enter_context(self.stream)
            yield

    @contextmanager
    def autocasting(self) -> Iterator[None]:
        with ExitStack() as stack:
            for device, dtype in zip(_DEVICES, self.autocast, strict=True):
                if dtype != _autocast(device):
                    stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
            yield


def settings_now() -> tuple[Any, ...]:
    """The current State as a plain tuple, which is faster to make and compares equal to one."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        tuple(map(_autocast, _DEVICES)) if internals.is_any_autocast_enabled() else _NO_AUTOCAST,
        guard.saved_tensor_hooks(),
        torch.accelerator.current_stream() if _HAS_CUDA and torch.cuda.is_initialized() else None,
        guard.is_traced() or internals.transforms_are_active(),
    )


def _autocast(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
