"""Huge pages for large outputs, whose first writing is otherwise bound by page faults."""

import ctypes
import functools
import mmap
from collections.abc import Callable

from torch import Tensor

_HUGE_PAGE = 2**21
WORTH_HUGE_PAGES = 2 * _HUGE_PAGE


def ask_for_huge_pages(output: Tensor) -> None:
    """Advise the system on the whole huge pages inside `output`. Only Linux takes such advice."""
    storage = output.untyped_storage()
    start = -(-storage.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
    length = (storage.data_ptr() + storage.nbytes() - start) // _HUGE_PAGE * _HUGE_PAGE
    if length > 0 and hasattr(mmap, "MADV_HUGEPAGE"):
        _madvise()(start, length, mmap.MADV_HUGEPAGE)


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    function = ctypes.CDLL(None).madvise
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return function
