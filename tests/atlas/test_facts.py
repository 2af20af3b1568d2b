import functools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special

import nonlin
from nonlin.activations.registry import GATES
from nonlin.atlas.facts import Facts
from nonlin.atlas.subject import find

pytestmark = pytest.mark.cpu_only


@functools.cache
def facts(name):
    return Facts.of(find(name))


@pytest.mark.parametrize(
    ("name", "gain"),
    {"relu": 2**0.5, "gelu": 1.53353, "silu": 1.67653, "tanh": 1.59254, "sigmoid": 1.84623}.items(),
)
def test_gains(name, gain):
    assert facts(name).gain == pytest.approx(gain, abs=5e-6)


def test_means():
    assert facts("relu").mean == pytest.approx((2 * math.pi) ** -0.5)
    assert facts("elu").mean == pytest.approx(0.160, abs=1e-3)
    assert facts("selu").mean == facts("tanh").mean == 0


@pytest.mark.parametrize(("name", "gate"), [("gelu", special.ndtr), ("silu", special.expit)])
def test_minima_agree_with_scipy(name, gate):
    found = optimize.minimize_scalar(lambda x: x * gate(x), bracket=(-3, -1, 0))
    assert facts(name).minimum.value == pytest.approx(found.fun, rel=1e-12)
    assert facts(name).minimum.where == f"at x = {found.x:.4g}"


@pytest.mark.parametrize(
    ("name", "label", "text"),
    [
        ("gelu", "formula", "x * ndtr(x)"),
        ("mish", "formula", "x * tanh(softplus(x))"),
        ("hardsigmoid", "formula", "(clamp(x, -3, 3) + 3) / 6"),
        ("softsign", "formula", "x / (1 + abs(x))"),
        ("tanh", "derivative", "1 - tanh(x)**2"),
        ("with_slopes(sign(x), x, 1)", "derivative", "1"),
        ("tanhshrink", "about", "x - tanh(x)."),
        ("silu", "about", "x σ(x)."),
        ("silu", "source", "Elfwing, Uchibe and Doya (2017)"),
        ("step", "source", "McCulloch and Pitts (1943)"),
        ("xielu", "source", "Huang and Schlag (2024)"),
        ("relu2", "about", "max(x, 0)²."),
        ("relu2", "source", "So et al. (2021)"),
        ("sigmoid", "source", None),
        ("logistic", "aliases", "logistic"),
        ("prelu", "parameters", "weight = 0.25 (an example: there is no default for weight)"),
        ("threshold", "jumps", "at x = 1"),
        ("relu", "minimum", "0 for x ≤ 0"),
        ("relu(x)**8", "minimum", "0 for x ≤ 0"),
        ("step", "minimum", "0 for x < 0"),
        ("swiglu", "minimum", "0 at x = 0"),
        ("elu", "minimum", "none; approaches -1 as x → -∞"),
        ("softsign", "minimum", "none; approaches -1 as x → -∞"),
        ("1 / (1 + x**2)", "minimum", "none; approaches 0 as x → ±∞"),
        ("x * log(x)", "minimum", "-0.3679 at x = 0.3679"),
        ("sin(x)", "minimum", "-1 at x = -7.854, -1.571, 4.712 and elsewhere"),
        ("gelu", "largest slope", "1.129 at x = 1.414"),
        ("sigmoid", "largest slope", "0.25 at x = 0"),
        ("hardswish", "largest slope", "approaches 1.5 near x = 3"),
        ("abs(x)", "largest slope", "1 for x < 0 or x > 0"),
        ("floor(x)", "largest slope", "0 everywhere, excluding jumps"),
        ("relu2", "largest slope", "unbounded"),
        ("sqrt(abs(x - 0.3))", "largest slope", "unbounded"),
        ("sin(1 / x)", "largest slope", "unbounded"),
        ("sin(1 / x)", "range", "-1 to 1"),
        ("x * sin(x)", "range", "-∞ to ∞"),
        ("tan(x)", "range", "-∞ to ∞"),
        ("log(abs(x - 0.3))", "range", "-∞ to ∞"),
        ("log(log(3 + abs(x)))", "range", "0.09405 to ∞"),
        ("1 / (x - 12345.6)**2", "range", "0 to ∞"),
        ("sqrt(sin(x))", "range", "0 to 1"),
        ("clamp(x, -1e5, 1e5)", "range", "-1e+05 to 1e+05"),
        ("1e-13 * sin(x)", "range", "-1e-13 to 1e-13"),
        ("exp(-(x - 500)**2)", "minimum", "none; approaches 0 as x → ±∞"),
        ("tanh(10000 * x)", "minimum", "none; approaches -1 as x → -∞"),
        ("1 / (1 + abs(x))", "range", "0 to 1"),
        ("exp(x)", "range", "0 to ∞"),
        ("log(x)", "undefined", "for x < 0"),
        ("log(x)", "gain", "not found: E[f(z)²] is undefined or does not converge"),
        ("asin(x)", "undefined", "for x < -1 or x > 1"),
        ("sin(x) / x", "undefined", "for x = 0"),
        ("log(-1 - x**2)", "undefined", "for every x"),
        ("log(-1 - x**2)", "range", "none"),
        ("0 * x", "gain", "none: the output is 0"),
        ("variance = 2; variance * x", "gain", "0.5"),
        ("1 / (x - 0.3)", "jumps", "at x = 0.3"),
        ("sign(x) * abs(x)**(1 / 3)", "jumps", None),
        ("tanh(10000 * x)", "jumps", None),
        ("exp(x**2)", "jumps", None),
    ],
)
@pytest.mark.filterwarnings("error")
def test_facts_in_words(name, label, text):
    assert facts(name).in_words().get(label) == text


@pytest.mark.parametrize("name", [*nonlin.names(), *GATES, "erf(2 * x) + asinh(x) / 3"])
def test_the_shown_formulas_compute_the_function_and_its_derivative(name):
    subject, shown = find(name), facts(name)
    declared = "".join(f"{key} = {value}; " for key, value in subject.values.items())
    x = np.linspace(-7, 7, 200)
    for text, expected in ((shown.formula, subject.value), (shown.derivative, subject.derivative)):
        assert not any(word in text for word in ("with_slopes", "float", "detach", "bell", "gauss"))
        # A formula has to mention x, which a constant derivative does not.
        actual = nonlin.get(f"{declared}{text} + 0 * x")(x)
        np.testing.assert_allclose(actual, expected(x), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", GATES)
def test_a_gated_name_is_that_unit_with_two_weights(name):
    x = torch.linspace(-3, 3, 13, dtype=torch.float64)
    gate, up = 0.5 * x, -2 * x
    arguments = [torch.cat([up, gate])] if name == "glu" else [gate, up]
    shown = find(name).at({"a": 0.5, "b": -2.0}).value(x.numpy())
    np.testing.assert_allclose(shown, getattr(nonlin, name)(*arguments), rtol=1e-12)


@settings(max_examples=15)
@given(st.integers(-200, 200), st.floats(0.1, 10), st.floats(-5, 5))
def test_a_bowl_and_a_step_are_found_wherever_they_are(tenths, width, level):
    values = {"c": tenths / 10, "w": width, "h": level}
    declared = "c = 0; w = 1; h = 0; "
    bowl = Facts.of(find(declared + "h + w * (x - c)**2").at(values))
    assert bowl.minimum.value == pytest.approx(level, abs=1e-10)
    assert bowl.minimum.where == f"at x = {tenths / 10:g}"
    assert (bowl.maximum.value, bowl.jumps) == (math.inf, None)
    stair = Facts.of(find(declared + "h * sin(x) + where(x > c, w, 0)").at(values))
    assert stair.jumps == f"x = {tenths / 10:g}"
