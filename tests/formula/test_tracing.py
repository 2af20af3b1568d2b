"""The ways in which people write activations, and the errors for those that cannot be fused."""

import functools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nonlin
from nonlin import FormulaError
from nonlin.formula import capture
from nonlin.ops import pointwise
from support.formulas import assert_like_torch, points, value_and_gradients

TWO = torch.tensor(2.0)


def augmented(x):
    y = x * 1
    alias = y
    y += 1
    y *= 3
    y -= x
    y /= 2
    y **= 2
    return alias


def masked_assignment(x):
    y = x.clone()
    y[x < 0] = 0.5
    return y


def in_place_keyword(x):
    y = F.relu(x + 3, inplace=True) - 2
    F.leaky_relu(y, 0.1, True)
    return y


def accumulated(x):
    total = torch.zeros_like(x)
    for k in range(1, 4):
        total += torch.sin(k * x) / k
    return total


SPELLINGS = {
    "operators": lambda x: (+x - 1) * (2 - x) / (3 + abs(x)) + 1 / (1 + x**2) + 2**-x,
    "comparisons": lambda x: x * (x > 0) + (x <= -1) * 2 + (x == 1) + (x != 2) * x + (1 >= x),  # noqa: SIM300
    "logic": lambda x: torch.where((x > 0) & ~(x > 2) | (x < -3), x, 0),
    "masks add as masks": lambda x: ((x > 0) + (x > 1) + (x > 0) * (x > 2)) * x,
    "numbers add as numbers": lambda x: ((x > 0).to(x.dtype) + (x > 1).long()) * x,
    "tensor on the left": lambda x: (TWO + x) * (TWO - x) * (TWO * x) + TWO / (x + 9) + TWO**x,
    "tensor on the right": lambda x: (x + TWO) * (x - TWO) / TWO + x**TWO + (x > TWO) * x,
    "tensor compared": lambda x: (TWO < x) * x + (TWO >= x) + (TWO == x) + (TWO != x) * x,  # noqa: SIM300
    "tensor's methods": lambda x: TWO.where(x > 0, x) + TWO.maximum(x) + TWO.type_as(x) * x,
    "NumPy on the right": lambda x: x * np.sqrt(2 / np.pi) + np.float32(2) + x ** np.int64(2),
    "NumPy on the left": lambda x: np.sqrt(2.0) * x + (np.float32(1) - x) * (np.float64(1) < x),
    "made beside x": lambda x: x.max(x.new_zeros(1)) + x.min(x.new_ones(())) * x.new_tensor(3),
    "placed beside x": lambda x: torch.max(x, torch.tensor([0.5], device=x.device, dtype=x.dtype)),
    "casts": lambda x: x.contiguous().to(x.device).type_as(x).to(dtype=x.dtype).type(x.dtype),
    "straight through": lambda x: x + (x.round() - x).detach(),
    "augmented": augmented,
    "masked assignment": masked_assignment,
    "inplace=True": in_place_keyword,
    "loop": accumulated,
    "partial of a C function": functools.partial(F.gelu, approximate="tanh"),
    "partial": functools.partial(F.leaky_relu, negative_slope=0.2),
    "C function": torch.tanh,
    "F.relu": F.relu,
    "F.elu": F.elu,
    "module": nn.SiLU(),
    "modules": nn.Sequential(nn.Softplus(2), nn.Hardtanh(0, 3), nn.ReLU(inplace=True)),
    "nonlin's own": lambda x: nonlin.gelu(x) + nonlin.swish(x, beta=x) * nonlin.nn.ELU(0.5)(x),
    "a derivative": lambda x: nonlin.silu.derivative(x),
}

PAPERS = {
    "APTx": lambda x: (1 + torch.tanh(x)) * 0.5 * x,
    "bent identity": lambda x: (torch.sqrt(x**2 + 1) - 1) / 2 + x,
    "cloglog": lambda x: 1 - torch.exp(-torch.exp(x)),
    "ELiSH": lambda x: torch.where(x >= 0, x, torch.exp(x) - 1) / (1 + torch.exp(-x)),
    "GCU": lambda x: x * torch.cos(x),
    "GoLU": lambda x: x * torch.exp(-torch.exp(-x)),
    "ISRLU": lambda x: torch.where(x >= 0, x, x * torch.rsqrt(1 + x * x)),
    "LiSHT": lambda x: x * torch.tanh(x),
    "Logish": lambda x: x * torch.log(1 + torch.sigmoid(x)),
    "Serf": lambda x: x * torch.erf(torch.log(1 + torch.exp(x))),
    "SMU": lambda x: (1.25 * x + 0.75 * x * torch.erf(2.5 * 0.75 * x)) / 2,
    "SQNL": lambda x: (u := x.clamp(-2, 2)) - u.sign() * u.pow(2) / 4,
    "StarReLU": lambda x: 0.8944 * F.relu(x) ** 2 - 0.4472,
    "symlog": lambda x: torch.sign(x) * torch.log1p(torch.abs(x)),
    "TeLU": lambda x: x * torch.tanh(torch.exp(x)),
    "xATLU": lambda x: x * ((torch.arctan(x) + math.pi / 2) / math.pi * 1.4 - 0.2),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling(name):
    assert_like_torch(SPELLINGS[name])


@pytest.mark.parametrize("name", PAPERS)
def test_activation_from_a_paper(name):
    assert_like_torch(PAPERS[name], dtypes=(torch.float64, torch.float32))


def test_parameter_where_torch_takes_a_number():
    activation = nonlin.activation(
        lambda x, a: F.softplus(x, beta=a) + F.elu(x, a) + torch.clamp(x, min=-a, max=2.0)
    )
    expected = F.softplus(points(), beta=1.5) + F.elu(points(), 1.5) + points().clamp(-1.5, 2)
    torch.testing.assert_close(activation(points(), 1.5), expected)


def test_activations_of_transformers():
    from transformers.activations import ACT2FN

    for name in ACT2FN:
        module = ACT2FN[name].double()
        captured = capture(module, like=points()[:, None])

        def fused(x):
            return pointwise(captured.formula, x, *captured.tensors)  # noqa: B023

        found, expected = (value_and_gradients(f, points()[:, None]) for f in (fused, module))
        torch.testing.assert_close(found, expected, rtol=1e-7, atol=1e-9, msg=name)


@pytest.mark.parametrize(
    "name",
    ["swish", "mish", "sigmoid", "tanh", "hard_swish", "hard_sigmoid", "hard_mish", "quick_gelu"],
)
def test_activations_of_timm(timm, name):
    function = getattr(timm.layers.activations, name)
    assert_like_torch(function)
    captured = capture(functools.partial(function, inplace=True))
    x = points()
    torch.testing.assert_close(pointwise(captured.formula, x), function(x.clone(), inplace=True))


def test_capture_makes_parameters_of_real_tensors():
    weight = torch.tensor([0.5, 2.0])
    captured = capture(lambda x: x.mul_(weight).add_(weight))
    assert captured.inplace
    assert captured.tensors == (weight,)
    assert pointwise(captured.formula, torch.ones(2), weight).tolist() == [1, 4]
    with pytest.raises(FormulaError, match="changes its input and returns something else"):
        capture(lambda x: x.add_(1) * 2)


class Rounding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()


def through_detach(x):
    x.detach().clamp_(0, 1)
    return x


def into_a_tensor(x):
    total = torch.zeros(1)
    total += x
    return total


def endless(x):
    while True:
        x = x.sin()


def doubled(times):
    activation = nonlin.activation(lambda x: x.sin())
    for _ in range(times):
        activation = nonlin.activation(lambda x: activation(activation(x)))  # noqa: B023
    return activation


REFUSED = [
    (lambda x: x if x > 0 else 0, "torch.where"),
    (lambda x: max(x, 0), "torch.maximum"),
    (lambda x: math.exp(x), "torch's functions in place of math's"),
    (lambda x: np.where(x > 0, x, 0), "torch's functions in place of math's"),
    (lambda x, n=2: sum(x**k for k in range(n)), "Literal"),
    (lambda x: x.sigmod(), "Did you mean 'sigmoid'"),
    (lambda x: x - x.mean(), "dim=-1 and keepdim=True"),
    (lambda x: x.cumsum(-1), "cumsum is not a pointwise operation"),
    (lambda x: F.linear(x, torch.ones(1, 1)), "linear is not a pointwise operation"),
    (lambda x: torch.cat([x, x]), "not pointwise"),
    (lambda x: x.max(), "over a tensor is not pointwise"),
    (lambda x: torch.max(x, 0), "along a dimension"),
    (lambda x: x[x > 0], "Indexing"),
    (lambda x: x % 2, "torch.floor"),
    (lambda x: x.div(2, rounding_mode="floor"), "torch.floor"),
    (lambda x: x ^ 2, r"A power is written \*\*"),
    (lambda x: x / x.shape[-1], "one element at a time"),
    (lambda x, a=1.0: a.view(1, -1) * x, "Shape a parameter before"),
    (lambda x: x.double(), "converts to torch.float64"),
    (lambda x: x.clamp(), "min, max or both"),
    (lambda x: x.round(decimals=1), "wrong arguments"),
    (lambda x: x * 1j, "real numbers"),
    (lambda x: x * torch.ones(3), "Make that an argument"),
    (nn.PReLU(), "Make that an argument|reads .ndim|reads .shape"),
    (lambda x: (x, x), "returned tuple"),
    (lambda x: Rounding.apply(x), "derivative="),
    (lambda x: nonlin.activation(lambda t: t * x)(x), "another formula"),
    (lambda x, drop=False: F.dropout(x) if drop else x, "{'drop': True} too. dropout is not"),
    (lambda x, a=1.0: x * torch.tensor(a), "needs no torch.tensor"),
    (through_detach, r"detach\(\).clone\(\)"),
    (into_a_tensor, "writes into"),
    (endless, "the limit is 500"),
    (lambda x: doubled(40)(x), "the limit is 500"),
]


@pytest.mark.parametrize(("function", "advice"), REFUSED)
def test_refusal_says_what_to_do(function, advice):
    with pytest.raises(FormulaError, match=f"is not a formula that nonlin can fuse.*({advice})"):
        nonlin.activation(function)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_defined_without_gradients(mode):
    with mode():
        activation = nonlin.activation(lambda x: x * x.sigmoid())
    assert_like_torch(F.silu, activation=activation)
