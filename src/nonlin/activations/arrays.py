"""NumPy arrays as tensors, without a copy wherever torch can describe their memory."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def as_tensor(array: Any, to_write: bool = False) -> Tensor:
    if to_write and not array.flags.writeable:
        raise ValueError("inplace=True cannot write into a read-only array.")
    can_share = array.dtype.isnative and array.flags.aligned and min(array.strides, default=0) >= 0
    if not can_share:
        array = np.array(array, array.dtype.newbyteorder("="), order="C")
    # from_numpy is quicker, but warns of a read-only array even if nothing writes to it.
    return torch.from_numpy(array) if array.flags.writeable else torch.from_dlpack(array)


def as_array(result: Tensor, target: Any = None) -> Any:
    """The result as an array, or `target` holding the result if the call is in place."""
    array = result.detach().numpy()
    if target is None:
        return array
    if not np.may_share_memory(array, target):
        target[...] = array
    return target
