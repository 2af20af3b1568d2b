"""Gains, moments, the variance map and the edge of chaos, against published values and SciPy."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, stats

import nonlin
from nonlin.health import edge_of_chaos, fixed_point, gain, moments, variance_map


@pytest.mark.parametrize(
    ("name", "expected", "inverse_deviation"),
    [
        ("relu", 1.41421, 1.71286),
        ("gelu", 1.53353, 1.70093),
        ("silu", 1.67653, 1.78719),
        ("tanh", 1.59254, 1.59254),
        ("sigmoid", 1.84623, 4.80131),
    ],
)
def test_reference_values(name, expected, inverse_deviation):
    assert nonlin.gain(name) == pytest.approx(expected, abs=6e-6)
    assert moments(name).variance ** -0.5 == pytest.approx(inverse_deviation, abs=6e-6)


def test_selu_normalises_itself():
    assert (moments("selu").mean, moments("selu").variance) == pytest.approx((0, 1), abs=1e-9)
    assert fixed_point("selu", 1.0, start=30) == pytest.approx(1, abs=1e-6)


def test_parameters_options_and_text():
    assert gain("leaky_relu", negative_slope=0.2) == pytest.approx(math.sqrt(2 / 1.04))
    assert gain("gelu", approximate="tanh") == pytest.approx(gain("gelu_tanh"))
    assert gain("sin(x)") == pytest.approx((0.5 - 0.5 * math.exp(-2)) ** -0.5)
    assert moments("exp(x)", 4).mean == pytest.approx(math.exp(2))


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.floats(-3, 3), st.floats(0.1, 100))
def test_a_jump_anywhere(threshold, variance):
    normal = stats.norm(scale=math.sqrt(variance))
    found = moments("threshold", variance, threshold=threshold, value=0.0)
    assert found.mean == pytest.approx(variance * normal.pdf(threshold), abs=1e-8)
    assert found.slope_mean_square == pytest.approx(normal.sf(threshold), abs=1e-8)


def test_the_variance_map_is_scipys_integral():
    density = stats.norm(scale=3).pdf
    square, _ = integrate.quad(lambda x: math.tanh(x) ** 2 * density(x), -40, 40, points=[0])
    assert variance_map("tanh", 9, 1.5, 0.1) == pytest.approx(1.5 * square + 0.1)
    assert variance_map("mish", 1) == pytest.approx(1)


@pytest.mark.parametrize(
    ("weights", "biases", "expected"), [(1.9, 0, 0), (2, 0, 1), (2.1, 0, math.inf), (1, 3, 6)]
)
def test_relus_fixed_points(weights, biases, expected):
    assert fixed_point("relu", weights, biases) == pytest.approx(expected)


def test_the_edge_of_chaos():
    tanh = edge_of_chaos("tanh", 0.05)
    assert (tanh.weight_variance, tanh.fixed_point) == pytest.approx((1.76095, 0.57005), abs=6e-6)
    assert tanh.stable
    assert edge_of_chaos("tanh").weight_variance == pytest.approx(1)
    assert edge_of_chaos("relu").weight_variance == pytest.approx(2)
    assert not edge_of_chaos("gelu").stable


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gain("log(x)"), "no finite mean"),
        (lambda: gain("1 / (x - 0.3)"), "no finite mean"),
        (lambda: gain("exp(x * x)"), "no finite mean"),
        (lambda: gain("relu(x - 1000)"), "no gain"),
        (lambda: moments("relu", -1), "variance must be"),
        (lambda: fixed_point("relu", math.nan), "weight_variance must be"),
        (lambda: edge_of_chaos("relu", 0.1), "no edge of chaos"),
        (lambda: edge_of_chaos("sign(x)"), "no edge of chaos"),
    ],
)
def test_what_has_no_answer_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
