"""The hardware and versions that a timing belongs to."""

import os
import platform
import re
import sys
from importlib.metadata import version
from pathlib import Path

import torch

from nonlin.bench.conditions import huge_page_mode
from nonlin.kernels.cpu.target import host

_OTHER_PEERS = ("onnxruntime", "openvino", "jax")


def describe_machine() -> dict[str, str]:
    return {
        "processor": _processor(),
        "logical cores": str(os.cpu_count()),
        "vectors": f"torch {torch.backends.cpu.get_cpu_capability()}, nonlin {_vectors()}",
        "huge pages": huge_page_mode(),
        "system": platform.platform(),
        "python": platform.python_version(),
        **{package: version(package) for package in ("nonlin", "torch", "llvmlite")},
        **{name: sys.modules[name].__version__ for name in _OTHER_PEERS if name in sys.modules},
    }


def _vectors() -> str:
    target = host()
    return "none" if target is None else {4: "NEON", 8: "AVX2", 16: "AVX512"}[target.lanes]


def _processor() -> str:
    # On Linux, platform.processor() gives the architecture at best.
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return model[1] if model else platform.processor() or platform.machine()
