"""The pointwise functions that are timed, each as nonlin runs it and as a torch user writes it."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import nonlin
from nonlin.bench import inputs
from nonlin.bench.inputs import Inputs

type Function = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Workload:
    """Two ways to compute one function, and the tensors to try them on."""

    name: str
    nonlin: Function
    eager: Function
    inputs: Inputs = inputs.dense
    # Labels that tell workloads of one name apart.
    variant: Mapping[str, str] = field(default_factory=dict)
    # More contenders.
    others: Mapping[str, Function] = field(default_factory=dict)
    has_gradient: bool = True


def _xielu(x: Tensor) -> Tensor:
    negative = 0.8 * (torch.expm1(x.clamp(max=-1e-6)) - x) + 0.5 * x
    return torch.where(x > 0, 0.8 * x * x + 0.5 * x, negative)


def _clamped_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    gate = gate.clamp(max=7)
    return (up.clamp(-7, 7) + 1) * gate * torch.sigmoid(1.702 * gate)


# The catalogue's members that torch.nn.functional has under another name, or lacks.
_IN_TORCH: dict[str, Function] = {
    "gelu_10": lambda x: F.gelu(x).clamp(-10, 10),
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "hard_mish": lambda x: 0.5 * x * (x + 2).clamp(0, 2),
    "identity": torch.clone,
    "laplace": lambda x: 0.5 * (1 + torch.erf((x - 0.707107) / (0.282095 * math.sqrt(2)))),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu2": lambda x: F.relu(x).square(),
    "sigmoid": torch.sigmoid,
    "snake": lambda x: x + torch.sin(x).square(),
    "sparse_plus": lambda x: torch.where(x >= 1, x, F.relu(x + 1).square() / 4),
    "sparse_sigmoid": lambda x: (F.hardtanh(x) + 1) / 2,
    "sqrtsoftplus": lambda x: F.softplus(x).sqrt(),
    "squareplus": lambda x: (x + torch.sqrt(x * x + 4)) / 2,
    "step": lambda x: (x >= 0).to(x.dtype),
    "swish": lambda x, beta: x * torch.sigmoid(beta * x),
    "tanh": torch.tanh,
    "xielu": _xielu,
}
# With its default, swish would be silu again.
_ARGUMENTS = {"swish": (1.5,), "threshold": (0.5, -1.0)}


def built_in(name: str) -> Workload:
    ours, theirs = nonlin.get(name), _IN_TORCH.get(name) or getattr(F, name)
    if extra := _ARGUMENTS.get(name):
        return Workload(name, lambda x: ours(x, *extra), lambda x: theirs(x, *extra))
    arranged = inputs.with_vectors(inputs.dense) if name == "prelu" else inputs.dense
    return Workload(name, ours, theirs, arranged, has_gradient=name != "step")


_GATED = (
    Workload("glu", nonlin.glu, F.glu, inputs.packed),
    Workload("bilinear", nonlin.bilinear, torch.mul, inputs.pair),
    Workload("reglu", nonlin.reglu, lambda gate, up: F.relu(gate) * up, inputs.pair),
    Workload("swiglu", nonlin.swiglu, lambda gate, up: F.silu(gate) * up, inputs.pair),
    Workload("geglu", nonlin.geglu, lambda gate, up: F.gelu(gate) * up, inputs.pair),
    Workload("clamped_swiglu", nonlin.clamped_swiglu, _clamped_swiglu, inputs.pair),
)

CATALOGUE = (*map(built_in, nonlin.names()), *_GATED)


def named(names: str) -> tuple[Workload, ...]:
    by_name = {workload.name: workload for workload in CATALOGUE}
    return tuple(by_name[name] for name in names.split())


SMOOTH_FUNCTIONS = named("sigmoid tanh elu selu softplus silu gelu gelu_tanh mish")
HEADLINE = SMOOTH_FUNCTIONS + named("swiglu geglu")


def gpt2_gelu(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def slow_snake(x: Tensor) -> Tensor:
    return x + 2 * torch.sin(0.5 * x) ** 2


def serf(x: Tensor) -> Tensor:
    return x * torch.erf(torch.log(1 + torch.exp(x)))


def logish(x: Tensor) -> Tensor:
    return x * torch.log(1 + torch.sigmoid(x))


def _rms(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)


def poly_norm(x: Tensor) -> Tensor:
    return (_rms(x**3) + _rms(x**2) + _rms(x)) / 3


def own_norm(x: Tensor) -> Tensor:
    return (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True).sqrt() + 1e-3)


def quiet_softmax(x: Tensor) -> Tensor:
    peak = x.amax(-1, keepdim=True)
    terms = torch.exp(x - peak)
    return terms / (torch.exp(-peak) + terms.sum(-1, keepdim=True))


ROW_FORMULAS = tuple(
    Workload(formula.__name__, nonlin.activation(formula), formula)
    for formula in (poly_norm, own_norm, quiet_softmax)
)

USER_FORMULAS = tuple(
    Workload(formula.__name__, nonlin.activation(formula), formula)
    for formula in (gpt2_gelu, slow_snake, serf, logish)
)
