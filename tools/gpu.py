"""Run the tests, the accuracy contract and the benchmark on a GPU, and write what was found.

    python tools/gpu.py [--rehearse] [--out FILE] [-- PYTEST_ARGUMENTS]

It works from a plain checkout, with the packages of the Python that runs it, and needs no network.
"""

import argparse
import importlib.util
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext, suppress
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
SOURCES = [str(ROOT / "src"), str(ROOT / "tests")]
sys.path[:0] = SOURCES

CONTRACT = "tests/activations/test_contract.py"
PATHS = {
    "contract": [CONTRACT],
    "tests": ["tests/cuda", "tests/ops", "tests/nn", "tests/activations", f"--ignore={CONTRACT}"],
    "models": ["tests/models"],
}
# Seconds after which a stage is stopped. Together they are ten minutes.
LIMITS = {"contract": 100, "tests": 170, "models": 150, "benchmark": 180}
# Each worker has a CUDA context of its own, and a few tests take gigabytes.
MOST_WORKERS, BYTES_PER_WORKER = 16, 4 * 2**30


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("gpu-results.json"))
    parser.add_argument("--rehearse", action="store_true", help="in the interpreter, with no GPU")
    parser.add_argument("--unhurried", action="store_true", help="give no stage a time limit")
    parser.add_argument("--only", choices=LIMITS, action="append", help="run this stage alone")
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("pytest", nargs="*", help="more arguments for pytest, after --")
    options = parser.parse_args()
    if options.measure:
        return measure(options.measure, options.rehearse)

    machine, workers = ({"device": "Triton's interpreter"}, 1) if options.rehearse else find_gpu()
    results = {"machine": machine | versions()}
    for name in options.only or LIMITS:
        print(f"\n== {name}", flush=True)
        limit = None if options.unhurried or options.rehearse else LIMITS[name]
        results[name] = run_stage(name, options, workers, limit)
        options.out.write_text(json.dumps(results, indent=2), encoding="utf-8")
    stages = {name: results[name] for name in LIMITS if name in results}
    for name, stage in stages.items():
        print(f"{name}: {stage['outcome']} after {stage['seconds']} s")
    print(f"The results are in {options.out}.")
    return int(any(stage["outcome"] != "passed" for stage in stages.values()))


def find_gpu():
    """Its description, and how many processes may test on it at once."""
    import torch

    from nonlin.ops import uses_kernel

    if not torch.cuda.is_available():
        sys.exit("error: this Python's torch sees no GPU. --rehearse runs without one.")
    if not uses_kernel(torch.ones(1, device="cuda")):
        sys.exit("error: nonlin has no kernels on this GPU; see 'When kernels run' in docs/gpu.md.")
    gpu = torch.cuda.get_device_properties()
    workers = min(MOST_WORKERS, len(os.sched_getaffinity(0)), gpu.total_memory // BYTES_PER_WORKER)
    return {"device": gpu.name, "bytes": gpu.total_memory}, workers


def versions():
    found = {name: importlib.import_module(name).__version__ for name in ("torch", "triton")}
    return {"python": platform.python_version(), **found}


def run_stage(name, options, workers, limit):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "report")
        if name == "benchmark":
            command = [__file__, f"--measure={file}", *["--rehearse"] * options.rehearse]
        else:
            command = [*pytest_command(name, options, workers), f"--junitxml={file}"]
        start = time.monotonic()
        outcome = run_python(command, limit)
        stage = {"outcome": outcome, "seconds": round(time.monotonic() - start)}
        if file.exists():
            stage |= json.loads(file.read_text()) if name == "benchmark" else read_junit(file)
        return stage


def pytest_command(name, options, workers):
    device = "interpreter" if options.rehearse else "cuda"
    # Most of the time goes into compiling kernels, which the cores can share.
    is_shared = workers > 1 and importlib.util.find_spec("xdist")
    sharing = [f"-n{workers}", "--dist=worksteal"] if is_shared else []
    return [
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        f"--device={device}",
        *sharing,
        *PATHS[name],
        *options.pytest,
    ]


def run_python(arguments, limit):
    path = os.pathsep.join(filter(None, [*SOURCES, os.environ.get("PYTHONPATH")]))
    changes = {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(
        [sys.executable, *arguments], cwd=ROOT, env=os.environ | changes
    ) as child:
        try:
            return "failed" if child.wait(limit) else "passed"
        except subprocess.TimeoutExpired:
            child.send_signal(signal.SIGINT)  # pytest then reports what it has seen.
            with suppress(subprocess.TimeoutExpired):
                child.wait(5)
            child.kill()
            return "ran out of time"


def read_junit(file):
    suite = ElementTree.parse(file).find("testsuite")
    faults = {
        f"{case.get('classname')}::{case.get('name')}": fault.text
        for case in suite
        for fault in case
        if fault.tag in ("failure", "error")
    }
    return {
        "tests": int(suite.get("tests")),
        "skipped": int(suite.get("skipped")),
        "faults": faults,
    }


def measure(file, rehearse):
    """The benchmark, saved after each case. A missed target fails it, unless it is rehearsed."""
    from nonlin.bench import BenchReport, Options
    from nonlin.bench.gpu import GPU, Scale, gpu_cases
    from nonlin.bench.result import SuiteResult
    from nonlin.bench.suite import Cell

    scale, route = Scale(), nullcontext()
    if rehearse:
        from support.gpus import interpreted

        scale, route = (
            Scale("cpu", tokens=16, width=128, features=32, classes=64, queued=1),
            interpreted(),
        )
    cases, cells = gpu_cases(Options(seconds=0 if rehearse else 0.5), scale), []
    with route:
        for case in cases:
            cells.append(Cell(case.labels, case.measure()))
            result = SuiteResult.judge(GPU, cells, not rehearse and len(cells) == len(cases))
            file.write_text(json.dumps(result.to_dict()))
    print(BenchReport(versions(), [result]))
    return int(not rehearse and not all(verdict.met for verdict in result.verdicts))


if __name__ == "__main__":
    sys.exit(main())
