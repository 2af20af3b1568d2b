"""Derivatives that a definition states for its parameters."""

import pytest
import torch

import nonlin


def jump(x, threshold=0.5, scale=1.0):
    return torch.where(x > threshold, scale * x, 0)


def near(x, threshold, scale):
    return -threshold * ((x - threshold).abs() < 0.5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_stated_derivative_replaces_the_derived_one_and_no_other(dtype):
    ours = nonlin.activation(jump, derivative={"threshold": near})
    given = [torch.randn(50, 8), torch.rand(8), torch.tensor(2.0)]
    x, threshold, scale = given = [each.to(dtype).requires_grad_() for each in given]
    expected = [*torch.autograd.grad(jump(*given).sum(), [x, scale]), near(*given).sum(0)]
    for function in (ours, nonlin.get(ours.text)):
        found = torch.autograd.grad(function(*given).sum(), [x, scale, threshold])
        torch.testing.assert_close(list(found), expected)


def test_the_input_goes_by_x():
    spike = nonlin.activation(
        lambda v, t=1.0: v > t, derivative={"x": lambda v, t: 2, "t": lambda v, t: -2}
    )
    module, x = spike.module(learn="t"), torch.randn(5, requires_grad=True)
    module(x).sum().backward()
    assert (x.grad.tolist(), module.t.grad) == ([2] * 5, -10)


def test_a_parameter_without_a_gradient_cannot_be_learned():
    for activation in (nonlin.activation(jump), nonlin.step):
        with pytest.raises(ValueError, match="cannot learn threshold: its derivative is zero"):
            activation.module(learn="threshold")
    assert nonlin.activation(jump).module(learn="scale").scale.requires_grad


def test_a_derivative_for_an_unknown_name():
    with pytest.raises(nonlin.FormulaError, match="'treshold', which is none of x, threshold"):
        nonlin.activation(jump, derivative={"treshold": near})
