"""Asking torch which dtype an operation gives, since each has its own rules under autocast."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_ANSWERS: dict[tuple[object, ...], torch.dtype] = {}


def dtype_in_torch(function: Callable[..., Tensor], values: Sequence[Any]) -> torch.dtype:
    """The dtype of `function(*values)`, found once on tiny rows. What torch refuses, raises."""
    x = values[0]
    is_autocast = torch.is_autocast_enabled("cpu" if x.is_cpu else "cuda")
    case = (function, x.is_cpu, is_autocast, *[getattr(value, "dtype", None) for value in values])
    if case not in _ANSWERS:
        tiny = [value if type(value) is float else value.new_ones(2) for value in values]
        with warnings.catch_warnings(action="ignore"):  # Of paths that only torch's kernel takes.
            _ANSWERS[case] = function(*tiny).dtype
    return _ANSWERS[case]
