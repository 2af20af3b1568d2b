"""Activation functions for PyTorch: write a formula, get accurate fused kernels."""

import importlib
from typing import TYPE_CHECKING, Any

from nonlin import nn
from nonlin.activations.activation import Activation, activation
from nonlin.activations.catalogue.exponential import celu, elu, selu, xielu
from nonlin.activations.catalogue.others import hardshrink, identity, snake, softshrink, tanhshrink
from nonlin.activations.catalogue.rectifiers import (
    leaky_relu,
    prelu,
    relu,
    relu2,
    relu6,
    rrelu,
    softplus,
    sparse_plus,
    sparse_sigmoid,
    sqrtsoftplus,
    squareplus,
    threshold,
)
from nonlin.activations.catalogue.saturating import (
    hardsigmoid,
    hardtanh,
    laplace,
    logsigmoid,
    sigmoid,
    softsign,
    step,
    tanh,
)
from nonlin.activations.catalogue.self_gated import (
    gelu,
    gelu_10,
    gelu_tanh,
    hard_mish,
    hardswish,
    mish,
    quick_gelu,
    silu,
    swish,
)
from nonlin.activations.gated import bilinear, clamped_swiglu, geglu, glu, maxout, reglu, swiglu
from nonlin.activations.linear import linear
from nonlin.activations.losses import cross_entropy, linear_cross_entropy
from nonlin.activations.norms import layer_norm, rms_norm
from nonlin.activations.random import alpha_dropout, dropout, stochastic_gate
from nonlin.activations.registry import get, names
from nonlin.activations.softmaxes import log_softmax, softmax
from nonlin.formula import FormulaError

if TYPE_CHECKING:
    from nonlin.atlas import show
    from nonlin.health import diagnose, gain, init_, monitor
    from nonlin.models import accelerate, from_pretrained, restore
    from nonlin.models.swap import swap  # The module of that name confuses mypy.
    from nonlin.studies import compare, search

__version__ = "0.1.0"

# These are imported at first use, which keeps `import nonlin` fast.
_TOOLS = {
    **dict.fromkeys(("accelerate", "from_pretrained", "restore", "swap"), "models"),
    **dict.fromkeys(("diagnose", "monitor", "gain", "init_"), "health"),
    **dict.fromkeys(("compare", "search"), "studies"),
    "show": "atlas",
}


def _load_tool(name: str) -> Any:
    if name in _TOOLS.values():
        return importlib.import_module(f"nonlin.{name}")
    if name not in _TOOLS:
        raise AttributeError(f"module 'nonlin' has no attribute {name!r}")
    return getattr(importlib.import_module(f"nonlin.{_TOOLS[name]}"), name)


if not TYPE_CHECKING:  # A type checker that saw `__getattr__` would accept any name.
    __getattr__ = _load_tool


def __dir__() -> list[str]:
    return sorted({*globals(), *_TOOLS})


__all__ = [
    "Activation",
    "FormulaError",
    "accelerate",
    "activation",
    "alpha_dropout",
    "bilinear",
    "celu",
    "clamped_swiglu",
    "compare",
    "cross_entropy",
    "diagnose",
    "dropout",
    "elu",
    "from_pretrained",
    "gain",
    "geglu",
    "gelu",
    "gelu_10",
    "gelu_tanh",
    "get",
    "glu",
    "hard_mish",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "identity",
    "init_",
    "laplace",
    "layer_norm",
    "leaky_relu",
    "linear",
    "linear_cross_entropy",
    "log_softmax",
    "logsigmoid",
    "maxout",
    "mish",
    "monitor",
    "names",
    "nn",
    "prelu",
    "quick_gelu",
    "reglu",
    "relu",
    "relu2",
    "relu6",
    "restore",
    "rms_norm",
    "rrelu",
    "search",
    "selu",
    "show",
    "sigmoid",
    "silu",
    "snake",
    "softmax",
    "softplus",
    "softshrink",
    "softsign",
    "sparse_plus",
    "sparse_sigmoid",
    "sqrtsoftplus",
    "squareplus",
    "step",
    "stochastic_gate",
    "swap",
    "swiglu",
    "swish",
    "tanh",
    "tanhshrink",
    "threshold",
    "xielu",
]
