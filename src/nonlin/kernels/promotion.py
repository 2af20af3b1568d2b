"""The dtype of a result, by torch's rules."""

from collections.abc import Sequence

import torch
from torch import Tensor


def result_dtype(tensors: Sequence[Tensor]) -> torch.dtype:
    """A 0-dim tensor counts only if its category (int, float, complex) is above all the others'."""
    if len({tensor.dtype for tensor in tensors}) == 1:
        return tensors[0].dtype
    with_dims = [tensor.dtype for tensor in tensors if tensor.ndim > 0]
    highest = max([-1, *[_category(dtype) for dtype in with_dims]])
    dtypes = with_dims + [tensor.dtype for tensor in tensors if _category(tensor.dtype) > highest]
    result = dtypes[0]
    for dtype in dtypes[1:]:
        result = result if dtype == result else torch.promote_types(result, dtype)
    return result


def _category(dtype: torch.dtype) -> int:
    return 2 if dtype.is_complex else 1 if dtype.is_floating_point else 0
