"""The state of the process, made the same for every case and contender."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

# glibc's largest threshold for taking a block straight from the system is 32 MiB.
_LARGE_BLOCK_BYTES = 31 * 2**20


def settle_allocator() -> None:
    """Put malloc in the state it has in any real workload, whichever cases ran before.

    Until a large block has been freed, glibc hands middling ones back to the system at once. Each
    call then pays for page faults, and most of all a contender with many temporaries.
    """
    torch.empty(_LARGE_BLOCK_BYTES, dtype=torch.uint8)


def has_equal_pages() -> bool:
    """Whether torch's large tensors get the same pages as nonlin's, which asks for huge ones."""
    return huge_page_mode() != "madvise" or os.environ.get("THP_MEM_ALLOC_ENABLE") == "1"


def huge_page_mode() -> str:
    """Linux's setting. Under "madvise", memory gets huge pages only on request."""
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    chosen = re.search(r"\[(\w+)\]", setting.read_text()) if setting.exists() else None
    return chosen[1] if chosen else "unknown"


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)
