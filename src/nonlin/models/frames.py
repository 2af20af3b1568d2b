"""Telling from the Python stack whether a call comes directly from a module's own forward.

A checkpointed function runs again in backward, after the enclosing forward has returned. Both runs
must compute and save the same tensors, so the enclosing module must not affect either.
"""

import sys
from collections.abc import Collection
from types import FrameType

CHECKPOINTS = frozenset({"torch.utils.checkpoint", "torch.autograd.function"})
# Any call of a child module counts too: hooks can checkpoint a child without leaving a frame.
MODULE_CALLS = frozenset({"torch.nn.modules.module"})


def caller_frame_id() -> int:
    """The id of the caller's frame. Holding the frame would keep its tensors alive in a cycle."""
    return id(sys._getframe(1))


def is_called_from(frame_id: int, not_through: Collection[str]) -> bool:
    """Whether that frame is on the stack, with none of these Python modules between it and here."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") not in not_through:
        if id(frame) == frame_id:
            return True
        frame = frame.f_back
    return False
