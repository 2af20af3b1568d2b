"""Comparing a formula with torch, and drawing random ones."""

import math

import torch
from hypothesis import strategies as st

import nonlin

TIES = [-6.0, -3.0, -2.0, -1.0, -0.5, -0.0, 0.0, 0.5, 1.0, 2.0, 3.0, 6.0]
NOT_FINITE = [math.inf, -math.inf, math.nan]


def points(dtype=torch.float64):
    """Ordinary numbers, and those at which formulas have their kinks."""
    return torch.cat([torch.linspace(-7.03, 7.11, 101), torch.tensor(TIES)]).to(dtype)


def value_and_gradients(function, *tensors):
    """The value, then the gradient of its sum for each tensor, with zeros where there is none."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    value = function(*[leaf.clone() for leaf in leaves])
    if not value.requires_grad:
        return value, *map(torch.zeros_like, leaves)
    ones = torch.ones_like(value)
    return value.detach(), *torch.autograd.grad(value, leaves, ones, materialize_grads=True)


def assert_like_torch(function, *parameters, activation=None, dtypes=(torch.float64,)):
    """As an activation, `function` has the value and the finite gradients that it has in torch.

    float64 takes the fallback, and float32 a kernel.
    """
    activation = activation or nonlin.activation(function)
    for dtype in dtypes:
        tensors = [each.to(dtype) for each in (points(), *parameters)]
        found = value_and_gradients(activation, *tensors)
        value, *gradients = value_and_gradients(function, *tensors)
        bound = 1e-9 if dtype == torch.float64 else 3e-5
        close = {"rtol": bound, "atol": bound, "equal_nan": True}
        torch.testing.assert_close(found[0], value.to(dtype), **close)
        for own, expected in zip(found[1:], gradients, strict=True):
            is_defined = expected.isfinite()
            if expected.shape == value.shape:
                is_defined &= value.isfinite()
            torch.testing.assert_close(own[is_defined], expected[is_defined], **close)


def texts(unary, binary, leaves, most):
    """Random expressions. `unary` and `binary` are format strings."""

    def extend(terms):
        return st.builds(str.format, st.sampled_from([*unary, *binary]), terms, terms)

    return st.recursive(st.sampled_from(leaves), extend, max_leaves=2 * most)
