"""The processor that kernels are built for."""

import ctypes
import functools
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    # The number of float32 elements in a vector register.
    lanes: int

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_amd(self) -> bool:
        """Only AMD has SSE4a, so this also detects processors that LLVM does not know."""
        return "+sse4a" in self.features


@functools.cache
def host() -> Target | None:
    """This machine, or None if it lacks the required instructions or cannot load kernels.

    Vectors are no wider than torch's, so ATEN_CPU_CAPABILITY=avx2 applies to nonlin too.
    """
    try:
        return _detect()
    except (OSError, ImportError, AttributeError) as error:
        warnings.warn(
            "nonlin uses torch's own operations on the CPU, because it cannot load a kernel: "
            f"{error} Set NONLIN_KERNELS=0 to choose that and silence this warning.",
            RuntimeWarning,
            stacklevel=2,
        )
        return None


def _detect() -> Target:
    import llvmlite.binding as llvm

    llvm.check_jit_execution()
    parallel_for_address()
    triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
    if triple.startswith(("aarch64", "arm64")):
        return Target(triple, cpu, "+neon", 4)
    features = llvm.get_host_cpu_features()
    if not triple.startswith("x86_64") or not all(map(features.get, ("avx2", "fma", "f16c"))):
        raise OSError("Kernels need a 64-bit ARM processor, or x86 with AVX2, FMA and F16C.")
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        return Target(triple, cpu, features.flatten() + ",-prefer-256-bit", 16)
    return Target(triple, cpu, features.flatten() + ",-avx512f", 8)


@functools.cache
def parallel_for_address() -> int:
    """The address of `torch_parallel_for`, from torch's stable C interface."""
    name = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform)
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / (name or "libtorch_cpu.so")))
    return ctypes.cast(library.torch_parallel_for, ctypes.c_void_p).value or 0
