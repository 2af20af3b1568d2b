"""The functions that are timed, each as nonlin runs it and as a torch user writes it."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

import nonlin

Function = Callable[..., Tensor]


@dataclass(frozen=True)
class Workload:
    """Two ways to compute one function of `inputs` tensors."""

    name: str
    nonlin: Function
    eager: Function
    inputs: int = 1


def built_in(name: str, eager: Function) -> Workload:
    return Workload(name, nonlin.get(name), eager)


def user_formula(formula: Function) -> Workload:
    return Workload(formula.__name__, nonlin.activation(formula), formula)


def gpt2_gelu(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def snake(x: Tensor) -> Tensor:
    return x + 2 * torch.sin(0.5 * x) ** 2


def serf(x: Tensor) -> Tensor:
    return x * torch.erf(torch.log(1 + torch.exp(x)))


def logish(x: Tensor) -> Tensor:
    return x * torch.log(1 + torch.sigmoid(x))


SMOOTH_FUNCTIONS = (
    built_in("sigmoid", torch.sigmoid),
    built_in("tanh", torch.tanh),
    built_in("elu", F.elu),
    built_in("selu", F.selu),
    built_in("softplus", F.softplus),
    built_in("silu", F.silu),
    built_in("gelu", F.gelu),
    built_in("gelu_tanh", functools.partial(F.gelu, approximate="tanh")),
    built_in("mish", F.mish),
)

USER_FORMULAS = tuple(map(user_formula, (gpt2_gelu, snake, serf, logish)))
