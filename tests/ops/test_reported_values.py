"""Inputs at which other libraries have been reported to go wrong."""

import math

import pytest
import torch

import nonlin
from support.catalogue import gradient


@pytest.fixture(params=["eager", "compiled"])
def prepare(request):
    if request.param == "eager":
        return lambda function: function
    torch.compiler.reset()
    return lambda function: torch.compile(
        lambda x: function(x), fullgraph=True, backend="aot_eager"
    )


def assert_relatively_close(found, expected, tolerance=0.0):
    expected = torch.tensor(expected, dtype=found.dtype)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=0, equal_nan=True)


def test_gelu_keeps_its_tail(prepare):
    gelu = prepare(nonlin.gelu)
    assert_relatively_close(gelu(torch.tensor([-5.5, -6.0])), [-1.0444259e-7, -5.9195259e-9], 6e-6)
    assert_relatively_close(gelu(torch.tensor([-10.0]).double()), [-7.6198530e-23], 1e-8)


@pytest.mark.parametrize("name", ["gelu", "silu", "mish"])
def test_infinities_and_nan(name, prepare):
    function = prepare(nonlin.get(name))
    x = torch.tensor([math.inf, -math.inf, math.nan], requires_grad=True)
    assert_relatively_close(function(x), [math.inf, 0.0, math.nan])
    assert_relatively_close(gradient(function, x), [1.0, 0.0, math.nan])


@pytest.mark.parametrize(
    "x", [torch.arange(8, 16.1, 1 / 16).bfloat16(), torch.tensor([256.0]).half()], ids=["bf", "h"]
)
def test_tanh_gelu_does_not_overflow_in_16_bits(x, prepare):
    function = prepare(nonlin.gelu_tanh)
    assert torch.equal(function(x), x)
    assert torch.equal(gradient(function, x), torch.ones_like(x))


def test_selus_derivative_far_down_in_float64(prepare):
    x = torch.tensor([-700.0], dtype=torch.float64)
    for found in (gradient(prepare(nonlin.selu), x), nonlin.selu.derivative(x)):
        assert_relatively_close(found, [1.7334290832552396e-304], 1e-14)


@pytest.mark.parametrize(
    ("name", "slope"),
    [("elu", 1.0), ("celu", 1.0), ("selu", 1.0507009873554805), ("xielu", 160.5), ("softplus", 1)],
)
def test_the_untaken_branch_leaks_no_nan(name, slope, prepare):
    found = gradient(prepare(nonlin.get(name)), torch.tensor([100.0]))
    assert_relatively_close(found, [slope], 1e-6)


def test_relu_of_nan_is_nan(prepare):
    assert prepare(nonlin.relu)(torch.full((33,), math.nan)).isnan().all()


def test_equal_inputs_give_identical_outputs():
    assert len(nonlin.sigmoid(torch.full((5, 2), 0.2)).unique()) == 1


@pytest.mark.parametrize(
    ("formula", "slope"),
    [
        (torch.relu, 0.0),
        (lambda x: x.clamp(min=0), 1.0 if torch.__version__ < "2.14" else 0.0),
        (lambda x: torch.maximum(x, -x * 0), 0.5),
        (lambda x: torch.log(1 + torch.exp(x)), 0.5),
    ],
    ids=["relu", "clamp", "maximum", "softplus"],
)
def test_each_spelling_keeps_its_own_slope_at_a_tie(formula, slope):
    x = torch.zeros(1)
    assert gradient(formula, x).item() == slope
    assert gradient(nonlin.activation(formula), x).item() == slope
