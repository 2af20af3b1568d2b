"""Activation functions for PyTorch: write a formula, get accurate fused kernels."""

from nonlin import nn
from nonlin.activations.activation import Activation, activation
from nonlin.activations.exponential import celu, elu, selu, xielu
from nonlin.activations.others import hardshrink, identity, snake, softshrink, tanhshrink
from nonlin.activations.rectifiers import (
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
from nonlin.activations.registry import get, names
from nonlin.activations.saturating import (
    hardsigmoid,
    hardtanh,
    laplace,
    logsigmoid,
    sigmoid,
    softsign,
    step,
    tanh,
)
from nonlin.activations.self_gated import (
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
from nonlin.formula import FormulaError
from nonlin.models import accelerate, restore

__all__ = [
    "Activation",
    "FormulaError",
    "accelerate",
    "activation",
    "celu",
    "elu",
    "gelu",
    "gelu_10",
    "gelu_tanh",
    "get",
    "hard_mish",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "identity",
    "laplace",
    "leaky_relu",
    "logsigmoid",
    "mish",
    "names",
    "nn",
    "prelu",
    "quick_gelu",
    "relu",
    "relu2",
    "relu6",
    "restore",
    "rrelu",
    "selu",
    "sigmoid",
    "silu",
    "snake",
    "softplus",
    "softshrink",
    "softsign",
    "sparse_plus",
    "sparse_sigmoid",
    "sqrtsoftplus",
    "squareplus",
    "step",
    "swish",
    "tanh",
    "tanhshrink",
    "threshold",
    "xielu",
]
