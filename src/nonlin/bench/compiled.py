"""torch.compile as a peer: compiled once for all sizes, and never quietly eager."""

import functools

import torch
from torch import Tensor

from nonlin.bench.workloads import Function, Workload

# Inductor chooses between a serial and a threaded loop by the first size that it sees.
_FIRST_SIZE = 2**20


@functools.lru_cache(maxsize=1)
def compiled(workload: Workload, dtype: torch.dtype, threads: int, backward: bool) -> Function:
    """The workload under torch.compile, ready for one dtype, thread count and pass."""

    def compiled_only(*inputs: Tensor) -> Tensor:
        # Dynamo folds this test away, so it costs nothing unless dynamo has given up.
        if not torch.compiler.is_compiling():
            raise RuntimeError("it ran the function without compiling it")
        return workload.eager(*inputs)

    # All workloads share the code object above, and with it dynamo's limit on recompiling.
    torch.compiler.reset()
    # With more compile threads, a pool of workers would start up beside the timings.
    function = torch.compile(
        compiled_only, fullgraph=True, dynamic=True, options={"compile_threads": 1}
    )
    inputs = [
        torch.ones(_FIRST_SIZE, dtype=dtype, requires_grad=backward) for _ in range(workload.inputs)
    ]
    try:
        function(*inputs)
    except RuntimeError as error:
        reason = str(error).strip().partition("\n")[0]
        raise OSError(
            f"torch.compile failed ({reason}). It needs a working C++ compiler; "
            "pass --no-compile to leave it out."
        ) from error
    return function
