"""The hardware and versions that a timing belongs to."""

import os
import platform
import re
import sys
from importlib.metadata import version
from pathlib import Path

import torch

from nonlin.kernels.cpu.target import host

_OTHER_PEERS = ("onnxruntime", "openvino", "jax")


def describe_machine() -> dict[str, str]:
    return {
        "processor": _processor(),
        "logical cores": str(os.cpu_count()),
        "vectors": f"torch {torch.backends.cpu.get_cpu_capability()}, nonlin {_vectors()}",
        "huge pages": _huge_pages(),
        "system": platform.platform(),
        "python": platform.python_version(),
        **{package: version(package) for package in ("nonlin", "torch", "llvmlite")},
        **{name: sys.modules[name].__version__ for name in _OTHER_PEERS if name in sys.modules},
    }


def _vectors() -> str:
    target = host()
    return "none" if target is None else {4: "NEON", 8: "AVX2", 16: "AVX512"}[target.lanes]


def _huge_pages() -> str:
    """Under "madvise" only those who ask get them, as nonlin does for large results."""
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    chosen = re.search(r"\[(\w+)\]", setting.read_text()) if setting.exists() else None
    return chosen[1] if chosen else "unknown"


def _processor() -> str:
    # On Linux, platform.processor() gives the architecture at best.
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return model[1] if model else platform.processor() or platform.machine()
