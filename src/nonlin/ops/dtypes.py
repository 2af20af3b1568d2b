"""The output dtype of a torch operation, found by running it, since autocast's rules vary."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_DTYPES: dict[tuple[object, ...], torch.dtype] = {}


def dtype_in_torch(function: Callable[..., Tensor], values: Sequence[Any]) -> torch.dtype:
    """The dtype of `function(*values)`, from one run on tiny tensors. torch's errors propagate."""
    x = values[0]
    is_autocast = torch.is_autocast_enabled("cpu" if x.is_cpu else "cuda")
    key = (function, x.is_cpu, is_autocast, *[getattr(value, "dtype", None) for value in values])
    if key not in _DTYPES:
        tiny = [value if type(value) is float else value.new_ones(2) for value in values]
        with warnings.catch_warnings(action="ignore"):  # Warnings here concern torch's kernel only.
            _DTYPES[key] = function(*tiny).dtype
    return _DTYPES[key]
