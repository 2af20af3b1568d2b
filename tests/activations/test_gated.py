"""Gated units in each layout, and maxout."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import nonlin
from support.comparing import assert_same_function, saved_bytes


def clamped(gate, up):
    gate, up = gate.clamp(max=7), up.clamp(-7, 7)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


UNITS = {
    "bilinear": lambda gate, up: gate * up,
    "reglu": lambda gate, up: F.relu(gate) * up,
    "geglu": lambda gate, up: F.gelu(gate) * up,
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "clamped_swiglu": clamped,
}
CUTS = {
    "first": lambda x, dim: x.chunk(2, dim),
    "second": lambda x, dim: x.chunk(2, dim)[::-1],
    "interleaved": lambda x, dim: x.unflatten(dim, (-1, 2)).unbind(dim % x.ndim + 1),
}


def sample(*shape):
    return 4 * torch.randn(shape)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("name", UNITS)
def test_two_tensors(name, dtype):
    inputs = sample(5, 77).to(dtype), sample(5, 77).to(dtype)
    assert_same_function(getattr(nonlin, name), UNITS[name], *inputs, twice=dtype.itemsize > 2)


@pytest.mark.parametrize("dim", [-1, 1])
@pytest.mark.parametrize("layout", CUTS)
@pytest.mark.parametrize("name", ["swiglu", "clamped_swiglu"])
def test_one_packed_tensor(name, layout, dim):
    assert_same_function(
        lambda x: getattr(nonlin, name)(x, layout=layout, dim=dim),
        lambda x: UNITS[name](*CUTS[layout](x, dim)),
        sample(3, 6, 150),
    )


def test_glu_is_torchs():
    assert_same_function(lambda x: nonlin.glu(x, 0), lambda x: F.glu(x, 0), sample(8, 40))
    assert_same_function(nonlin.nn.GLU(), torch.nn.GLU(), sample(8, 40))


def test_geglu_in_its_tanh_form():
    assert_same_function(
        lambda gate, up: nonlin.geglu(gate, up, approximate="tanh"),
        lambda gate, up: F.gelu(gate, approximate="tanh") * up,
        sample(99),
        sample(99),
    )


def test_any_activation_with_a_learned_parameter_and_a_broadcast_gate():
    assert_same_function(
        nonlin.snake.gated,
        lambda gate, up, alpha: (gate + torch.sin(alpha * gate) ** 2 / alpha) * up,
        torch.randn(1, 40),
        torch.randn(6, 40),
        torch.rand(40) + 0.5,
    )


def test_activations_with_rules_of_their_own():
    gate, up, weight = sample(4, 3, 20), sample(4, 3, 20), torch.rand(3)
    torch.testing.assert_close(nonlin.prelu.gated(gate, up, weight), F.prelu(gate, weight) * up)


@pytest.mark.parametrize("layout", CUTS)
def test_a_packed_tensor_is_saved_alone_and_uncopied(layout):
    x = sample(16, 64).requires_grad_()
    y = nonlin.swiglu(x, layout=layout)
    assert saved_bytes(lambda: nonlin.swiglu(x, layout=layout)) == x.nbytes
    assert y.grad_fn.next_functions[0][0].variable is x


def test_one_tensor_as_both_halves_and_backward_twice():
    x = torch.randn(50, requires_grad=True)
    e = x.exp()
    before, y = e.clone(), nonlin.swiglu(e, e)
    expected = torch.autograd.grad((F.silu(x.exp()) * x.exp()).sum(), x)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x, retain_graph=True), expected)
    assert torch.equal(e, before)


@pytest.mark.cpu_only
def test_numpy_arrays():
    packed = sample(4, 10)
    found = nonlin.swiglu(packed.numpy(), layout="first")
    np.testing.assert_allclose(found, UNITS["swiglu"](*packed.chunk(2, -1)), rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nonlin.swiglu(x), "layout='first'"),
        (lambda x: nonlin.swiglu(x, layout="last"), "'last'"),
        (lambda x: nonlin.swiglu(x, x, layout="first"), "two tensors"),
        (lambda x: nonlin.glu(x, 0), "even size"),
        (lambda x: nonlin.maxout(x, 3), "whole number of groups"),
    ],
)
def test_bad_calls_say_why(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(3, 8))


@given(pieces=st.sampled_from([1, 2, 3, 9]), groups=st.integers(1, 40), dim=st.integers(-2, 1))
def test_maxout_with_ties(pieces, groups, dim):
    x = torch.randint(-2, 3, (pieces * groups, pieces * 5)).float()
    assert_same_function(
        nonlin.nn.Maxout(pieces, dim),
        lambda x: x.unflatten(dim, (-1, pieces)).max(dim % 2 + 1).values,
        x,
    )


def test_maxout_shows_a_nan_in_any_piece():
    assert nonlin.maxout(torch.zeros(3, 3).fill_diagonal_(torch.nan), 3).isnan().all()


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("BilinearGLU", "bilinear"),
        ("ReGLU", "reglu"),
        ("GEGLU", "geglu"),
        ("SwiGLU", "swiglu"),
        ("ClampedSwiGLU", "clamped_swiglu"),
    ],
)
def test_modules(module, name):
    gate, up, kind = sample(3, 20), sample(3, 20), getattr(nonlin.nn, module)
    expected = UNITS[name](gate, up)
    torch.testing.assert_close(kind()(gate, up), expected)
    torch.testing.assert_close(kind("second")(torch.cat([up, gate], -1)), expected)


def test_a_gated_module_learns_a_value_for_each_channel_of_a_half():
    unit = nonlin.nn.Gated("swish", "first", learn="beta", channels=20)
    x = sample(3, 40)
    unit(x).sum().backward()
    torch.testing.assert_close(unit(x), UNITS["swiglu"](*x.chunk(2, -1)))
    assert unit.activation.beta.grad.count_nonzero() == 20


@pytest.mark.parametrize("name", UNITS)
def test_a_number_for_the_gate_is_refused(name):
    with pytest.raises(TypeError, match=r"takes a tensor.* but got float"):
        getattr(nonlin, name)(2.0, torch.ones(3, requires_grad=True))
