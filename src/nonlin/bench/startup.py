"""What is paid once in a process: the import, and getting a formula ready."""

import json
import statistics
import subprocess
import sys
from pathlib import Path

from nonlin.bench.suite import Case, Options

_PROBE = Path(__file__).with_name("startup_probe.py")


def startup_cases(options: Options) -> list[Case]:
    """One case, left out when the run is about particular functions."""
    return [] if options.functions else [Case({"process": "fresh"}, measure_startup)]


def measure_startup(processes: int = 3) -> dict[str, float]:
    """The median seconds of each step, over several new interpreters."""
    runs = [_probe() for _ in range(processes)]
    return {step: statistics.median(run[step] for run in runs) for step in runs[0]}


def _probe() -> dict[str, float]:
    # -P keeps this folder, whose file names could shadow other modules, off the path.
    command = [sys.executable, "-P", str(_PROBE)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
