"""torch.compile as a peer: built for the threads and vectors in use, with no fallback to eager."""

from collections.abc import Callable
from typing import Any

import torch

from nonlin.bench.workloads import Function


def compiled(eager: Function, warm: Callable[[Function], object], dynamic: bool) -> Function:
    """`eager` under torch.compile. `warm` runs it once, and so has its passes compiled."""

    def compiled_only(*inputs: Any) -> Any:
        # Dynamo folds this test away, so it costs nothing unless dynamo has given up.
        if not torch.compiler.is_compiling():
            raise RuntimeError("it ran the function without compiling it")
        return eager(*inputs)

    # All functions share the code object above, and with it dynamo's limit on recompiling.
    torch.compiler.reset()
    function = torch.compile(compiled_only, fullgraph=True, dynamic=dynamic, options=settings())
    try:
        warm(function)
    except RuntimeError as error:
        reason = str(error).strip().partition("\n")[0]
        raise OSError(
            f"torch.compile failed ({reason}). It needs a working C++ compiler; "
            "pass --no-compile to leave it out."
        ) from error
    return function


def settings() -> dict[str, Any]:
    """Inductor's options. Those that are stated become part of its disk cache's key."""
    bits = {"AVX2": 256, "AVX512": 512}.get(torch.backends.cpu.get_cpu_capability())
    # With more compile threads, a pool of workers would start up beside the timings.
    return {"compile_threads": 1, "cpp.threads": torch.get_num_threads(), "cpp.simdlen": bits}
