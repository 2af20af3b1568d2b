"""Compiling source with Triton, and launching on a tensor's device and its current stream."""

import itertools
import linecache
from collections.abc import Callable, Sequence
from typing import Any

import torch

# The lowering has chosen every fused multiply-add, and the hash wraps around on purpose.
_OPTIONS = {"enable_fp_fusion": False, "sanitize_overflow": False, "num_stages": 1}
_ALIGNMENT = 16

_serials = itertools.count()
# Triton unloads a kernel when it is freed, though a CUDA graph may replay it at any later time.
_captured: set[Any] = set()


def load(source: str, integers: Sequence[str]) -> Any:
    """The function in `source`. Its first launch compiles it for any values of `integers`."""
    import triton
    import triton.language as tl
    from triton.language.extra import libdevice

    # Triton asks `inspect` for the text, once, and `inspect` asks `linecache`.
    file = f"<nonlin kernel {next(_serials)}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    try:
        namespace = {"__name__": __name__, "tl": tl, "libdevice": libdevice}
        exec(compile(source, file, "exec"), namespace)
        return triton.jit(namespace["nonlin_kernel"], do_not_specialize=integers)
    finally:
        linecache.cache.pop(file, None)


def launcher(
    function: Any, tiles: int, warps: int, integers: Sequence[int], device: torch.device
) -> Callable[[Sequence[Any]], None]:
    """A function that launches the kernel. Its operands must have the same dtypes at each call.

    Triton's own dispatch takes longer than a small kernel. On NVIDIA its choice of kernel depends
    only on the pointers' alignment, so it is cached for each alignment. On ROCm it also depends on
    the size of each storage, so Triton always dispatches.
    """
    grid, index = (tiles, 1, 1), device.index
    can_cache = torch.version.hip is None
    chosen: dict[tuple[bool, ...], tuple[Any, Callable[..., None]]] = {}

    def launch(operands: Sequence[Any]) -> None:
        aligned = tuple([type(v) is float or not v.data_ptr() % _ALIGNMENT for v in operands])
        if aligned in chosen:
            compiled, run = chosen[aligned]
            run(*operands, *integers)
        else:
            compiled = function[grid](*operands, *integers, num_warps=warps, **_OPTIONS)
            if can_cache:
                chosen[aligned] = compiled, compiled[grid]
        if torch.cuda.is_current_stream_capturing():
            _captured.add(compiled)

    def launch_on_device(operands: Sequence[Any]) -> None:
        # Triton takes the current device, and that device's current stream.
        if torch.cuda.current_device() == index:
            launch(operands)
        else:
            with torch.cuda.device(index):
                launch(operands)

    return launch_on_device
