"""Choosing the engine of a product: the generated kernel, torch's oneDNN, or torch's BLAS.

The choice depends only on the processor, the threads and the sizes. If it used a timing, two runs
could take different paths and round differently. docs/products.md has the measurements.
"""

import ctypes
from typing import Literal

import torch
from torch import Tensor

from nonlin.internals import onednn_linear
from nonlin.kernels.cpu import binding
from nonlin.kernels.cpu.memory import address_to_read

type Engine = Literal["generated", "onednn"]

# With a shorter side or fewer multiply-adds, packing and Python overhead cancel the gain.
SHORTEST_SIDE, LEAST_WORK = 16, 2**25
# The generated kernel has not been timed on more threads.
_MAX_THREADS = 2


def engine_for(rows: int, depth: int, columns: int) -> Engine | None:
    """The engine for a product of these sizes, or None for torch's own matmul."""
    processor, threads = binding.host(), torch.get_num_threads()
    is_large = min(rows, depth, columns) >= SHORTEST_SIDE and rows * depth * columns >= LEAST_WORK
    if not (is_large and processor and processor.is_amd) or _may_round_to_bfloat16():
        return None
    if "+avx512f" not in processor.features:
        # On one thread, MKL is just as fast.
        return "generated" if 1 < threads <= _MAX_THREADS else None
    # MKL does not use AVX-512 on AMD processors.
    if threads <= _MAX_THREADS:
        return "generated"
    return "onednn" if processor.lanes == 16 and _has_onednn() else None


def _may_round_to_bfloat16() -> bool:
    """True after `torch.set_float32_matmul_precision("medium")`, which makes torch faster."""
    return torch.backends.mkldnn.matmul.fp32_precision == "bf16"  # type: ignore[attr-defined]


def _has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and bool(
        torch.backends.mkldnn.enabled and onednn_linear()
    )


def with_onednn(out: Tensor, addend: Tensor | None, a: Tensor, b: Tensor) -> None:
    bias = None if addend is out or addend is None else addend.detach().contiguous()
    product = onednn_linear()(_dense(a), _dense(b).T, bias, "none", [], "")
    if addend is out:
        out += product
    else:
        out.copy_(product)


def _dense(matrix: Tensor) -> Tensor:
    """oneDNN is very slow on a non-contiguous matrix, and would copy a copy-on-write one."""
    if not (matrix.is_contiguous() or matrix.T.is_contiguous()):
        return matrix.detach().clone()
    memory = (ctypes.c_float * matrix.numel()).from_address(address_to_read(matrix))
    return torch.frombuffer(memory, dtype=torch.float32).as_strided(matrix.shape, matrix.stride())
