"""Every function that a formula may call means what it means in torch."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import nonlin
from nonlin.formula.vocabulary import FUNCTIONS
from support.formulas import NOT_FINITE, TIES, assert_like_torch, points, value_and_gradients

UNARY = """abs absolute acos acosh arccos arccosh arcsin arcsinh arctan arctanh asin asinh atan
    atanh ceil clone cos cosh detach erf erfc exp exp2 expit expm1 fix floor frac isfinite isinf
    isnan log log10 log1p log2 logical_not logit ndtr neg negative ones_like positive reciprocal
    relu round rsqrt sgn sigmoid sign sin sinc sinh sqrt square tan tanh trunc zeros_like"""
BINARY = """add clamp_max clamp_min copysign div divide eq ge greater greater_equal gt le less
    less_equal logaddexp logical_and logical_or logical_xor lt max maximum min minimum mul multiply
    ne not_equal pow rsub sub subtract true_divide"""
OTHERS = {
    "addcdiv": lambda x: torch.addcdiv(x, x, 2 + x * x, value=0.3),
    "addcmul": lambda x: x.addcmul(x, x + 1, value=-2),
    "bitwise_and": lambda x: torch.bitwise_and(x > 0, x < 2) * x,
    "bitwise_not": lambda x: torch.bitwise_not(x > 0) * x,
    "bitwise_or": lambda x: torch.bitwise_or(x < 0, x > 2) * x,
    "bitwise_xor": lambda x: ((x > 0) ^ (x > 2)) * x,
    "bool": lambda x: torch.where(x.floor().bool(), x, 2),
    "clamp": lambda x: x.clamp(-1, 2) + x.clamp(min=0) + x.clamp(None, 3) + x.clamp(2, 1),
    "clip": lambda x: torch.clip(x, min=-x.abs() / 2, max=x * x + 1),
    "float": lambda x: (x > 0).float() * x,
    "full_like": lambda x: torch.full_like(x, 0.25, dtype=x.dtype) * x,
    "heaviside": lambda x: x * torch.heaviside(x.detach() - 1, x.new_tensor(0.5)),
    "lerp": lambda x: torch.lerp(x, x * x, 0.3) + x.lerp(-x, x.sigmoid()),
    "masked_fill": lambda x: x.masked_fill(x < 1, -2.0),
    "where": lambda x: torch.where(x > 1, x * x, -x) + x.where(x < 0, 3),
}
# These are nonlin's own primitives, and NumPy's name for pow.
NOT_IN_TORCH = "bell confine gauss log1pexp mish_gate mish_slope with_slopes power"


def in_torch(name):
    return getattr(torch, name, None) or getattr(torch.special, name)


def spellings(name):
    """The function in torch and in torch.special, then the method, then the method in place."""
    functions = [getattr(owner, name) for owner in (torch, torch.special) if hasattr(owner, name)]
    methods = [each for each in (name, f"{name}_") if hasattr(torch.Tensor, each)]
    return functions + [lambda x, *rest, m=m: getattr(x.clone(), m)(*rest) for m in methods]


def test_every_function_is_tested_and_documented():
    assert {*UNARY.split(), *BINARY.split(), *OTHERS, *NOT_IN_TORCH.split()} == set(FUNCTIONS)
    page = (Path(__file__).parents[2] / "docs" / "formulas.md").read_text(encoding="utf-8")
    documented = {FUNCTIONS.get(word) for word in re.findall(r"`(\w+)", page)}
    assert [name for name, function in FUNCTIONS.items() if function not in documented] == []


@pytest.mark.parametrize("name", UNARY.split())
def test_unary_function(name):
    function = in_torch(name)
    assert_like_torch(lambda x: function(x))
    formulas = {nonlin.activation(lambda x: f(x)).formula for f in spellings(name)}  # noqa: B023
    assert formulas == {nonlin.get(f"{name}(x)").formula}


@pytest.mark.parametrize("name", UNARY.split())
def test_unary_function_beyond_the_finite_numbers(name):
    x = torch.tensor(NOT_FINITE, dtype=torch.float64)
    expected = in_torch(name)(x).double()
    torch.testing.assert_close(nonlin.get(f"{name}(x)")(x), expected, equal_nan=True)


@pytest.mark.parametrize("name", BINARY.split())
def test_binary_function_on_every_pair_of_special_values(name):
    function, activation = in_torch(name), nonlin.get(f"a = None; {name}(x, a)")
    formulas = {nonlin.activation(lambda x, a: f(x, a)).formula for f in spellings(name)}  # noqa: B023
    assert formulas == {activation.formula}

    special = torch.tensor([*TIES, 0.3, -1.7, *NOT_FINITE])
    x, a = torch.cartesian_prod(special, special).T.contiguous()
    expected = value_and_gradients(function, x, a)
    is_finite = x.isfinite() & a.isfinite() & expected[0].isfinite()
    # A synonym shares its kernel with the function that it stands for.
    for dtype in (torch.float32, torch.float64):
        value, *gradients = value_and_gradients(activation, x.to(dtype), a.to(dtype))
        torch.testing.assert_close(value.float(), expected[0].float(), equal_nan=True)
        for own, other in zip(gradients, expected[1:], strict=True):
            # torch's copysign divides by x for its slope.
            compared = is_finite & other.isfinite() & ((x != 0) | (name != "copysign"))
            torch.testing.assert_close(own.float()[compared], other[compared])


@pytest.mark.parametrize("name", OTHERS)
def test_other_function(name):
    assert_like_torch(OTHERS[name])


KEYWORDS = [
    lambda x: torch.add(x, other=x * x, alpha=0.5) - torch.sub(input=x, other=1, alpha=3),
    lambda x: torch.where(condition=x > 0, input=x, other=x.exp()),
    lambda x: torch.pow(x.abs(), exponent=1.5) + torch.pow(2, x),
    lambda x: torch.div(x, 2, rounding_mode="trunc") + x.div(3, rounding_mode=None),
    lambda x: torch.logit(x / 7, eps=0.01),
    lambda x: torch.sigmoid(x, out=None) + torch.max(x, other=-x),
]


@pytest.mark.parametrize("function", KEYWORDS)
def test_keywords(function):
    assert_like_torch(function)


FUNCTIONAL = {
    "celu": {"alpha": 0.5},
    "elu": {"alpha": 0.3},
    "gelu": {"approximate": "tanh"},
    "hardshrink": {"lambd": 1.0},
    "hardtanh": {"min_val": -2.0, "max_val": 3.0},
    "leaky_relu": {"negative_slope": 0.2},
    "rrelu": {"lower": 0.1, "upper": 0.2},
    "softplus": {"beta": 2.0, "threshold": 4.0},
    "softshrink": {"lambd": 1.0},
    "threshold": {"threshold": 1.0, "value": -2.0},
    **{name: {} for name in ("hardsigmoid", "hardswish", "logsigmoid", "mish", "relu", "relu6")},
    **{name: {} for name in ("selu", "sigmoid", "silu", "softsign", "tanh", "tanhshrink")},
}


@pytest.mark.parametrize("name", FUNCTIONAL)
def test_functional(name):
    function, keywords = getattr(F, name), FUNCTIONAL[name]
    activation = nonlin.activation(lambda x: function(x, **keywords) * x)
    found = value_and_gradients(activation, points())
    expected = value_and_gradients(lambda x: function(x, **keywords) * x, points())
    # torch's hardsigmoid has float32's 1/6 for its slope, in float64 too.
    torch.testing.assert_close(found, expected, rtol=1e-7, atol=1e-7)
    if in_place := getattr(F, f"{name}_", None):
        written = nonlin.activation(lambda x: in_place(x.clone(), *keywords.values()) * x)
        assert written.formula is activation.formula


# Ramachandran, Zoph and Le, Searching for Activation Functions (2017).
SEARCH_UNARY = [
    *(lambda x, beta, name=name: getattr(torch, name)(x) for name in ("abs", "sqrt", "exp", "sin")),
    *(lambda x, beta, name=name: getattr(x, name)() for name in ("cos", "sinh", "cosh", "tanh")),
    *(lambda x, beta, name=name: getattr(x, name)() for name in ("asinh", "atan", "sinc", "erf")),
    lambda x, beta: x,
    lambda x, beta: -x,
    lambda x, beta: x**2,
    lambda x, beta: x**3,
    lambda x, beta: beta * x,
    lambda x, beta: x + beta,
    lambda x, beta: torch.log(x.abs() + 1e-3),
    lambda x, beta: x.clamp(min=0),
    lambda x, beta: x.clamp(max=0),
    lambda x, beta: x.sigmoid(),
    lambda x, beta: F.softplus(x),
    lambda x, beta: torch.exp(-(x**2)),
    lambda x, beta: beta,
]
SEARCH_BINARY = [
    lambda a, b, beta: a + b,
    lambda a, b, beta: a * b,
    lambda a, b, beta: a - b,
    lambda a, b, beta: a / (b + 1e-3),
    lambda a, b, beta: torch.max(a, b),
    lambda a, b, beta: torch.min(a, b),
    lambda a, b, beta: a.sigmoid() * b,
    lambda a, b, beta: torch.exp(-beta * (a - b) ** 2),
    lambda a, b, beta: torch.exp(-beta * (a - b).abs()),
    lambda a, b, beta: beta * a + (1 - beta) * b,
]


@pytest.mark.parametrize("turn", range(len(SEARCH_BINARY)))
def test_search_space(turn):
    """Each binary function has every unary one on either side."""
    binary, others = SEARCH_BINARY[turn], SEARCH_UNARY[turn + 1 :] + SEARCH_UNARY[: turn + 1]
    for left, right in zip(SEARCH_UNARY, others, strict=True):
        assert_like_torch(
            lambda x, beta: binary(left(x, beta), right(x, beta), beta),  # noqa: B023
            torch.full_like(points(), 0.7),
        )
