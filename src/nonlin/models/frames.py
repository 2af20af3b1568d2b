"""Whether a call belongs to a block's own forward, or to a part of it that may be run again alone.

A checkpointed function runs a second time in backward, when the block's forward has long returned.
Both runs must draw the same masks and save the same tensors, so the block must not affect either.
"""

import sys
from collections.abc import Collection
from types import FrameType

CHECKPOINTS = frozenset({"torch.utils.checkpoint", "torch.autograd.function"})
# Hooks can checkpoint a child, and leave no frame of their own.
CHECKPOINTS_AND_CHILDREN = CHECKPOINTS | {"torch.nn.modules.module"}


def here() -> int:
    """A mark for the caller's frame. The frame itself would keep its tensors alive in a cycle."""
    return id(sys._getframe(1))


def is_beneath(mark: int, without: Collection[str]) -> bool:
    """Whether the marked frame led to this call, and not by way of these Python modules."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") not in without:
        if id(frame) == mark:
            return True
        frame = frame.f_back
    return False
