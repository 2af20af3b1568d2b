"""The hardware and versions that a timing belongs to."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

import torch


def describe_machine() -> dict[str, str]:
    return {
        "processor": _processor(),
        "logical cores": str(os.cpu_count()),
        "torch's vector instructions": torch.backends.cpu.get_cpu_capability(),
        "system": platform.platform(),
        "python": platform.python_version(),
        **{package: version(package) for package in ("nonlin", "torch", "llvmlite")},
    }


def _processor() -> str:
    # On Linux, platform.processor() gives the architecture at best.
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return model[1] if model else platform.processor() or platform.machine()
