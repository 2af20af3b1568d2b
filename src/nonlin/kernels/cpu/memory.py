"""New tensors for a kernel to write. The first writing of a large one is bound by page faults."""

import ctypes
import functools
import math
import mmap
from collections.abc import Callable

import torch
from torch import Tensor

from nonlin.internals import data_address, empty_strided_cpu
from nonlin.kernels.layout import Strides

_HUGE_PAGE = 2**21
_WORTH_HUGE_PAGES = 2 * _HUGE_PAGE


def allocator(
    shape: tuple[int, ...], strides: Strides, dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    allocate = functools.partial(empty_strided_cpu, shape, strides, dtype)
    if math.prod(shape) * dtype.itemsize < _WORTH_HUGE_PAGES or not hasattr(mmap, "MADV_HUGEPAGE"):
        return allocate
    return lambda: _on_huge_pages(allocate())


def address_to_read(tensor: Tensor) -> int:
    """`data_ptr` would copy a tensor that is copy-on-write. Freed memory has the address 0."""
    start = data_address(tensor)
    return start and start + tensor.storage_offset() * tensor.itemsize


def _on_huge_pages(tensor: Tensor) -> Tensor:
    """Advise Linux on the whole huge pages that lie inside the tensor."""
    address = tensor.data_ptr()
    start = -(-address // _HUGE_PAGE) * _HUGE_PAGE
    stop = (address + tensor.nbytes) // _HUGE_PAGE * _HUGE_PAGE
    _madvise()(start, stop - start, mmap.MADV_HUGEPAGE)
    return tensor


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    function = ctypes.CDLL(None).madvise
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return function
