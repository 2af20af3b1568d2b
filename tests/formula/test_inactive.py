import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import nonlin
from nonlin.formula.inactive import inactive_range

FAR, TINY = -(2.0**24), 2.0**-149


def silent(text, *values):
    return inactive_range(*nonlin.get(text).bound(*values))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *[(text, (FAR, 0)) for text in ("relu", "relu2", "relu6", "x * (x > 0)", "tanh(relu(x))")],
        ("relu(x - 1) ** 3", (FAR, 1)),
        ("hardswish", (FAR, -3)),
        ("softshrink", (-0.5, 0.5)),
        # At 0 its value is 0, but its slope is 1.
        ("clamp(x, min=0)", (FAR, -TINY if torch.__version__ < "2.14" else 0)),
        *[(text, None) for text in ("gelu", "silu", "leaky_relu", "relu(x) + 1", "x ** 2")],
        # Below 0 these are 0 times infinity, or 0 times NaN.
        *[(text, None) for text in ("relu(x) * exp(-x)", "relu(x) * log(x)", "relu(x) * sqrt(x)")],
    ],
)
def test_known_ranges(text, expected):
    assert silent(text) == expected


def test_the_range_follows_the_parameters():
    assert silent("leaky_relu", 0.0) == (FAR, 0)
    assert silent("leaky_relu", 0.1) is None
    assert silent("threshold", 0.25, 0.0) == (FAR, 0.25)
    assert silent("threshold", 0.25, math.nan) is None
    assert silent("leaky_relu", torch.zeros((), requires_grad=True)) is None


def assert_silent(activation):
    found = inactive_range(*activation.bound())
    if found is not None:
        low, high = found
        steps = torch.logspace(-40, 8, 200)
        x = torch.cat([low + steps, high - steps, torch.tensor(found)]).clamp(low, high)
        y = activation(x.requires_grad_())
        assert not y.any() and not torch.autograd.grad(y.sum(), x)[0].any()
    return found is not None


def test_the_catalogue_is_silent_where_it_is_said_to_be():
    functions = [nonlin.get(name) for name in nonlin.names() if name != "threshold"]
    assert sum(assert_silent(each) for each in functions if each.bound()) >= 8


_leaves = st.sampled_from(["x", "relu(x)", "relu(x - 0.3)", "(x / 3 + 0.1)", "(x > 2)"])
_shapes = st.sampled_from(
    ["{} * {}", "({} + {})", "relu({} - {})", "{} / (x - {})", "sqrt({}) * {}", "{} * exp(x * {})"]
)
_texts = st.recursive(
    _leaves, lambda each: st.builds(str.format, _shapes, each, each), max_leaves=4
)


@settings(max_examples=40)
@given(_texts)
def test_no_range_is_invented(text):
    assert_silent(nonlin.get(f"x * 0 + {text}".replace("(x > 2)", "where(x > 2, 1, 0)")))
