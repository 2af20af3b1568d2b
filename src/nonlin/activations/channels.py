"""Parameters with a value for each channel, and how they broadcast against an input."""

from typing import Any

import torch
from torch import Tensor


def is_per_channel(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 1


def along(value: Any, input: Tensor, dim: int) -> Any:
    """Shape a per-channel value so that it broadcasts along `dim`; pass anything else through."""
    return _along(value, input, dim) if isinstance(value, (Tensor, torch.fx.Proxy)) else value


@torch.fx.wrap  # fx cannot trace a branch on the input's shape.
def _along(value: Any, input: Tensor, dim: int) -> Any:
    if not is_per_channel(value):
        return value
    channels = value.shape[0]
    if channels == 1:
        return value.reshape(())
    if not -input.ndim <= dim < input.ndim or input.shape[dim] != channels:
        raise ValueError(
            f"This module has {channels} channels along dim={dim}, but the input has shape "
            f"{tuple(input.shape)}. Set dim to the channel dimension (-1 for the last)."
        )
    return value.reshape(
        [channels if axis == dim % input.ndim else 1 for axis in range(input.ndim)]
    )


def check_broadcast(function: str, name: str, value: Tensor, input: Tensor) -> None:
    for own, other in zip(reversed(value.shape), reversed(input.shape)):  # noqa: B905
        if own != 1 and other != 1 and own != other:
            raise ValueError(
                f"{function}: {name} of shape {tuple(value.shape)} does not broadcast against "
                f"the input's {tuple(input.shape)}. Shapes line up from the right, so give a "
                f"per-channel tensor trailing ones, as in {name}.view(-1, 1, 1)."
            )
