"""The state of the process, made the same for every case and contender."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

# glibc's largest threshold for taking a block straight from the system is 32 MiB.
_LARGE_BLOCK_BYTES = 31 * 2**20


def settle_allocator() -> None:
    """Put malloc in the state it has in any real workload, whichever cases ran before.

    Until a large block has been freed, glibc hands middling ones back to the system at once. Each
    call then pays for page faults, and most of all a contender with many temporaries.
    """
    torch.empty(_LARGE_BLOCK_BYTES, dtype=torch.uint8)


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
