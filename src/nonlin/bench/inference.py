"""Whole models in inference, against OpenVINO and ONNX Runtime where those are installed."""

import contextlib
import functools
import io
import itertools
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from nonlin.bench.conditions import settle_allocator, using_threads
from nonlin.bench.limit import beside_limit, multiply_adds, share_of_limit
from nonlin.bench.models import BERT, LLAMA, runners_for
from nonlin.bench.runtimes import REST_SECONDS, onnxruntime_session
from nonlin.bench.suite import Case, Options, Suite
from nonlin.bench.targets import at_least, over_both_peers, ratio, where
from nonlin.loading.workload import as_model_error
from nonlin.workloads.inputs import Sizes
from nonlin.workloads.runner import Runner, float_tensors

_SOURCES = (BERT, "sentence-transformers/all-MiniLM-L6-v2", "google/vit-base-patch16-224", LLAMA)
type Run = Callable[[list[np.ndarray]], np.ndarray]


def _name(source: str) -> str:
    return source.rpartition("/")[2]


def inference_cases(options: Options, sources: Sequence[str] = _SOURCES) -> list[Case]:
    if options.is_about_tensors or not find_spec("transformers"):
        return []
    return [
        Case(
            {"model": _name(source), "threads": threads},
            functools.partial(_measure, source, threads, options),
        )
        for source, threads in itertools.product(
            sources, options.threads or [torch.get_num_threads()]
        )
    ]


def _measure(source: str, threads: int, options: Options) -> dict[str, float]:
    settle_allocator()
    with using_threads(threads), as_model_error(f"cannot measure {source}"):
        runners = runners_for(source, Sizes(8, 128), "float32", threads, options.compile)
        calls: dict[str, Callable[[], object]] = {n: each.infer for n, each in runners.items()}
        calls |= _in_runtimes(runners["eager"], threads)
        work = multiply_adds(calls["eager"])
        return beside_limit(calls, work, options.seconds, rest=REST_SECONDS)


class _FirstOutput(nn.Module):
    def __init__(self, runner: Runner) -> None:
        super().__init__()
        self.model, self.given = runner.model, runner.inputs.kwargs
        self.names = [name for name, each in self.given.items() if isinstance(each, Tensor)]

    def forward(self, *tensors: Tensor) -> Tensor:
        given = self.given | dict(zip(self.names, tensors, strict=True))
        return next(float_tensors(self.model(**given)))


def _in_runtimes(runner: Runner, threads: int) -> dict[str, Callable[[], object]]:
    """Both run one ONNX export, and have to give eager's result."""
    loaders = {name: load for name, load in _LOADERS.items() if find_spec(name)}
    if not loaders or not find_spec("onnxscript"):
        return {}
    model = _FirstOutput(runner).eval()
    tensors = tuple(model.given[name] for name in model.names)
    arrays, expected = [each.numpy() for each in tensors], runner.infer()[0]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        file = Path(folder, "model.onnx")
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            torch.onnx.export(model, tensors, file, verbose=False)
        runs = {name: load(file, threads) for name, load in loaders.items()}
    for name, run in runs.items():
        if (error := (torch.tensor(run(arrays)) - expected).norm() / expected.norm()) > 1e-4:
            raise ValueError(f"{name} differs from eager by {error:.1e}")
    return {name: functools.partial(run, arrays) for name, run in runs.items()}


def _in_onnxruntime(file: Path, threads: int) -> Run:
    session = onnxruntime_session(str(file), threads)
    names = [each.name for each in session.get_inputs()]
    return lambda arrays: session.run(None, dict(zip(names, arrays, strict=True)))[0]


def _in_openvino(file: Path, threads: int) -> Run:
    # Importing its converter would report to Intel. Without that, openvino imports all the same.
    sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    request = openvino.Core().compile_model(file, "CPU", settings).create_infer_request()
    return lambda arrays: request.infer(arrays, share_outputs=True)[0]


_LOADERS = {"onnxruntime": _in_onnxruntime, "openvino": _in_openvino}

INFERENCE_SUITE = Suite(
    "inference",
    "whole models without their heads, in float32, on 8 × 128 tokens or 8 images",
    inference_cases,
    [
        *(at_least(1, f"speed-up over {n}, worst model", ratio(n, "nonlin")) for n in _LOADERS),
        at_least(
            0.82, f"{_name(BERT)}: share of the limit", where(share_of_limit, model=_name(BERT))
        ),
        over_both_peers(),
    ],
)
