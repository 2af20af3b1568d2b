"""Rewrites, limits and derivatives: the same function, and right in the tails."""

import math

import mpmath
import pytest
import torch
from hypothesis import given, settings

import nonlin
from support.formulas import assert_like_torch, points, texts, value_and_gradients

NAMES = ("exp", "log", "log1p", "tanh", "erf", "sigmoid", "relu", "maximum", "clamp")
IN_TORCH = {name: getattr(torch, name) for name in NAMES}
EXACTLY = {name: getattr(mpmath, name) for name in NAMES[:6]}

# A text, what it becomes, and an input at which float32 would lose all or most of it.
TAILS = [
    ("1 + erf(x)", "erfc(-x)", -6),
    ("1 - erf(x)", "erfc(x)", 6),
    ("erf(x) - 1", "-erfc(x)", 6),
    ("0.5 + 0.5 * erf(x)", "0.5 * erfc(-x)", -6),
    ("tanh(x) + 1", "2 * sigmoid(2 * x)", -20),
    ("1 - tanh(x)", "2 * sigmoid(-2 * x)", 20),
    ("tanh(x) / 2 + 0.5", "sigmoid(2 * x)", -20),
    ("1 - sigmoid(x)", "sigmoid(-x)", 30),
    ("1 / (1 + exp(-x))", "sigmoid(x)", 30),
    ("exp(x) / (exp(x) + 1)", "sigmoid(x)", 100),
    ("exp(x) - 1", "expm1(x)", 2**-40),
    ("1 - exp(x)", "-expm1(x)", 2**-40),
    ("3 * exp(x) - 3", "3 * expm1(x)", 2**-40),
    ("log(1 + x)", "log1p(x)", 2**-40),
    ("log(1 - x)", "log1p(-x)", 2**-40),
    ("log(1 + exp(x))", "log1pexp(x)", 100),
    ("log(sigmoid(x))", "-log1pexp(-x)", -200),
    ("tanh(log1p(exp(x)))", "mish_gate(x)", -30),
]


def in_torch(text):
    return lambda x: eval(text, IN_TORCH, {"x": x})


@pytest.mark.parametrize(("text", "rewritten", "far"), TAILS)
def test_rewrite_keeps_the_function_and_mends_its_tail(text, rewritten, far):
    activation = nonlin.get(text)
    assert activation.text == rewritten
    assert_like_torch(in_torch(text), activation=activation)

    def exact(x):
        return eval(text, EXACTLY, {"x": x})

    with mpmath.workdps(120):
        expected = [float(mpmath.diff(exact, mpmath.mpf(far), order)) for order in (0, 1)]
    found = value_and_gradients(activation, torch.tensor(float(far)))
    assert [each.item() for each in found] == pytest.approx(expected, rel=2e-6, abs=1e-37)


UNARY = ["exp(tanh({}))", "tanh({})", "erf({})", "sigmoid({})", "relu({})", "abs({})", "(-{})"]
UNARY += ["(1 + {})", "(1 - {})", "({} - 1)", "({} + 0)", "(2 * {})", "({} * -0.5)", "({} / 4)"]
UNARY += ["(0.5 + 0.5 * {})", "({} ** 1)", "({} ** 2)", "({} ** 0)", "clamp({}, 0, 1)"]
UNARY += ["log(1 + abs({}))", "(1 / (1 + exp(tanh({}))))", "log(sigmoid(tanh({})))"]
BINARY = ["({} + {})", "({} - {})", "({} * {})", "({} / (1 + exp(tanh({}))))"]


@settings(max_examples=150)
@given(texts(UNARY, BINARY, ["x"], 5))
def test_random_formulas_keep_their_values_and_kinks(text):
    assert_like_torch(in_torch(text), activation=nonlin.get(f"({text})"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_ties_stay_apart(dtype):
    slopes = {"relu(x)": 0, "clamp(x, 0)": 1, "max(x, 0)": 0.5, "abs(x)": 0, "hardtanh(x, 0, 1)": 0}
    slopes["clamp(x, 0)"] *= torch.__version__ < "2.14"
    zero = torch.zeros((), dtype=dtype)
    assert {text: nonlin.get(text).derivative(zero).item() for text in slopes} == slopes


def test_merged_factors_stay_in_range():
    assert nonlin.get("(1e10 * x) * (1e10 * x)")(torch.tensor(1e-25)) == pytest.approx(1e-30, abs=0)
    assert nonlin.get("0.25 * x * x")(torch.tensor(3e19)) == pytest.approx(2.25e38)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_decay_wins_at_infinity_and_nan_stays(dtype):
    x = torch.tensor([-math.inf, -1e30, math.nan], dtype=dtype)
    expected = torch.tensor([0, 0, math.nan], dtype=dtype)
    for text in ("x**2 * exp(x)", "x / (1 + exp(-x))", "0.5 * x * (1 + erf(x))"):
        for found in value_and_gradients(nonlin.get(text), x):
            torch.testing.assert_close(found, expected, equal_nan=True)
    assert nonlin.get("x**1.5 * exp(x)")(x[1:]).isnan().all()
    assert nonlin.get("a = 1; a * x * exp(x)")(x, math.nan).isnan().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_untaken_branch_leaks_no_nan(dtype):
    activation = nonlin.get("where(x > 0, sqrt(x), exp(x))")
    _, slope = value_and_gradients(activation, torch.tensor([1024, -1, 0], dtype=dtype))
    assert slope.tolist() == pytest.approx([1 / 64, math.exp(-1), 1])


@pytest.mark.parametrize(
    "text", ["x * tanh(softplus(x))", "erf(x) * atan(x) + asinh(x)", "asin(x / 8) + 2**x * cosh(x)"]
)
def test_second_derivatives(text):
    assert torch.autograd.gradgradcheck(nonlin.get(text), points()[:101:10].requires_grad_())


@pytest.mark.parametrize(
    ("step", "count"),
    [
        (lambda y, x: y.relu().sin(), 240),
        (lambda y, x: y.relu() * y.abs().clamp(max=1), 120),
        (lambda y, x: y.clamp(min=x), 490),
    ],
)
def test_a_derivative_grows_in_step_with_its_formula(step, count):
    def chain(x):
        y = x.sin()
        for _ in range(count):
            y = step(y, x)
        return y

    activation = nonlin.activation(chain)
    assert activation.formula.gradient((True,)).size < 12 * activation.formula.size
    assert_like_torch(chain, activation=activation)
