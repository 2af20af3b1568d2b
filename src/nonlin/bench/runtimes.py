"""ONNX Runtime and JAX as peers in the forward pass, where they are installed."""

import functools
import os
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from nonlin.bench.contenders import against_eager
from nonlin.bench.grid import Calls, Point
from nonlin.bench.suite import Options

# Longer than any of the three thread pools spins after its work.
REST_SECONDS = 0.03

_ONNX_NODES = {
    "sigmoid": "y = Sigmoid(x)",
    "tanh": "y = Tanh(x)",
    "elu": "y = Elu(x)",
    "selu": "y = Selu(x)",
    "softplus": "y = Softplus(x)",
    "silu": "gate = Sigmoid(x) y = Mul(x, gate)",
    "gelu": "y = Gelu(x)",
    "gelu_tanh": 'y = Gelu<approximate = "tanh">(x)',
    "mish": "y = Mish(x)",
}


def against_runtimes(point: Point, options: Options) -> Calls:
    calls = against_eager(point, options)
    if point.dtype != torch.float32:
        return calls
    name, array = point.workload.name, point.arguments()[0].numpy()
    if find_spec("onnx") and find_spec("onnxruntime"):
        calls["onnxruntime"] = _in_onnxruntime(name, array, point.threads)
    # JAX has no setting for its number of threads.
    if find_spec("jax") and point.threads == os.cpu_count():
        calls["jax"] = _in_jax(name, array)
    return calls


def _in_onnxruntime(name: str, array: np.ndarray, threads: int) -> Callable[[], object]:
    import onnx.parser

    kind = f"float{list(array.shape)}"
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 20]> '
        f"activation ({kind} x) => ({kind} y) {{ {_ONNX_NODES[name]} }}"
    )
    session = onnxruntime_session(model.SerializeToString(), threads)
    return lambda: session.run(None, {"x": array})[0]


def onnxruntime_session(model: bytes | str, threads: int) -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    # Its threads may spin within a run, but not on into the next contender's turn.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, settings, providers=["CPUExecutionProvider"])


def _in_jax(name: str, array: np.ndarray) -> Callable[[], object]:
    import jax

    if name.startswith("gelu"):
        function = jax.jit(functools.partial(jax.nn.gelu, approximate=name == "gelu_tanh"))
    else:
        function = jax.jit(getattr(jax.nn, name))
    x = jax.device_put(array, jax.devices("cpu")[0])
    return lambda: function(x).block_until_ready()
