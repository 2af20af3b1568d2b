"""Cases that need a new process: start-up times and memory leaks."""

import functools
import json
import statistics
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from nonlin.bench.suite import Case, Options
from nonlin.extras import require

_PROBES = Path(__file__).with_name("probes.py")

SHALLOW, DEEP = 30, 120


def startup_cases(options: Options) -> list[Case]:
    case = Case({"process": "fresh"}, functools.partial(probe, "startup", processes=3))
    return [] if options.functions else [case]


def depth_cases(options: Options) -> list[Case]:
    models = ["demo", "llama"] if find_spec("transformers") else ["demo"]
    return [
        Case({"model": model, "layers": layers}, functools.partial(probe, "depth", model, layers))
        for model in ([] if options.functions else models)
        for layers in (SHALLOW, DEEP)
    ]


def leak_cases(options: Options) -> list[Case]:
    # The warm-up is long enough to fill the caches of formulas and kernels, which are bounded.
    jobs = {} if options.functions else {"calls": (1000, 100_000), "formulas": (300, 1000)}
    return [
        Case(
            {"job": job, "warm-up count": warm_up, "count": count, "measure": "resident memory"},
            functools.partial(measure_growth, job, warm_up, count),
        )
        for job, (warm_up, count) in jobs.items()
    ]


def measure_growth(job: str, warm_up: int, count: int) -> dict[str, float]:
    require("bench", "psutil")
    return probe("growth", job, warm_up, count)


def probe(name: str, *arguments: str | int, processes: int = 1) -> dict[str, float]:
    """What a function of probes.py returns in a new interpreter: the medians, over several."""
    # -P keeps this folder, whose file names could shadow other modules, off the path.
    command = [sys.executable, "-P", str(_PROBES), json.dumps([name, *arguments])]
    outputs = [subprocess.check_output(command) for _ in range(processes)]
    runs = [json.loads(output.splitlines()[-1]) for output in outputs]
    return {step: statistics.median(run[step] for run in runs) for step in runs[0]}
