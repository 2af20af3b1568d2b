"""Users' formulas that reduce along the last dimension, against the same code run by torch."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import nonlin
from nonlin import FormulaError
from support.comparing import assert_same_function, saved_bytes
from support.models import accelerated, assert_agree, kernel_nodes, module_of


def rms(x):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)


def poly_norm(x, a=0.3, b=0.4):
    return a * rms(x**3) + b * rms(x**2) + 0.3 * rms(x) + 0.1


def own_norm(x, a=1.0, b=0.0):
    deviation = (x.var(-1, keepdim=True, correction=0) + 0.1).sqrt()
    return torch.tanh((x - x.mean(dim=-1, keepdim=True)) / deviation) * a + b


def quiet_softmax(x, a=1.0, b=1.0):
    peak = (a * x).amax(-1, keepdim=True)
    terms = torch.exp(a * x - peak)
    return terms / (b * b * torch.exp(-peak) + terms.sum(-1, keepdim=True))


def by_the_largest(x, a=1.0, b=0.0):
    return F.gelu(x * a) / torch.amax(x.abs(), -1, True) + b * x.norm(dim=-1, keepdim=True)


def torchs_own(x, a=1.0, b=1.0):
    return F.softmax(a * x, -1) + b * F.normalize(x, dim=-1) * torch.linalg.norm(
        x, dim=-1, keepdim=True
    )


FUNCTIONS = [poly_norm, own_norm, quiet_softmax, by_the_largest, torchs_own]


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_values_and_derivatives(function, dtype):
    given = [each.to(dtype) for each in (torch.randn(3, 5, 70), torch.rand(70), torch.tensor(0.7))]
    assert_same_function(
        nonlin.activation(function), function, *given, twice=dtype != torch.bfloat16
    )


@settings(max_examples=25)
@given(st.sampled_from(FUNCTIONS[:3]), st.integers(0, 3), st.integers(1, 300), st.booleans())
def test_any_shape_and_layout(function, rows, width, transposed):
    torch.manual_seed(width)
    x = torch.randn(width, rows).T if transposed else torch.randn(rows, width)
    torch.testing.assert_close(nonlin.activation(function)(x), function(x), rtol=1e-4, atol=1e-5)


def test_one_kernel_saves_only_the_input():
    x, ours = torch.randn(64, 100, requires_grad=True), nonlin.activation(poly_norm)
    assert saved_bytes(lambda: ours(x)) == x.nbytes and len(kernel_nodes(ours(x))) == 1


def test_ties_share_the_gradient_of_amax_and_nan_spreads():
    function = lambda x: x * x.amax(-1, keepdim=True)  # noqa: E731
    x = torch.tensor([[1.0, 3, 3, -2]])
    assert_same_function(nonlin.activation(function), function, x)
    assert nonlin.activation(function)(torch.tensor([1, torch.nan])).isnan().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_stated_derivative_inside_holds_on_every_route(dtype):
    binary = nonlin.activation(lambda x: x.sign(), derivative=lambda x: 1)
    ours = nonlin.activation(lambda x: binary(x) * x.abs().mean(-1, keepdim=True))

    def peer(x):
        return (x + (x.sign() - x).detach()) * x.abs().mean(-1, keepdim=True)

    assert_same_function(ours, peer, torch.randn(4, 9, dtype=dtype))


@pytest.mark.parametrize("function", FUNCTIONS)
def test_text_pickles_modules_and_in_place(function):
    ours, x = nonlin.activation(function), torch.randn(4, 33)
    module = ours.module(learn=["a"], channels=33, dim=-1)
    in_place = lambda x: ours(x.clone(), inplace=True)  # noqa: E731
    for other in (
        nonlin.get(ours.text),
        pickle.loads(pickle.dumps(ours)),
        copy.deepcopy(module),
        in_place,
    ):
        torch.testing.assert_close(other(x), function(x))


def test_compile_vmap_and_feed_forward():
    ours, x = nonlin.activation(poly_norm), torch.randn(4, 8)
    compiled = torch.compile(lambda x: ours(x, 0.5), backend="aot_eager", fullgraph=True)
    assert_same_function(compiled, lambda x: poly_norm(x, 0.5), x, twice=False)
    torch.testing.assert_close(torch.vmap(ours)(x), poly_norm(x))
    block = nonlin.nn.FeedForward(8, activation=ours, gated=True)
    torch.testing.assert_close(block(x), block.down(poly_norm(block.gate(x)) * block.up(x)))


@pytest.mark.cpu_only
@pytest.mark.parametrize("function", FUNCTIONS[:3])
def test_accelerate_fuses_them_as_they_are_written(function):
    original, x = module_of(lambda m, x: function(x)), torch.randn(256, 512, requires_grad=True)
    model = accelerated(original)
    assert_agree(model, original, x)
    assert len(kernel_nodes(model(x))) == 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x - x.mean(-1), "keepdim=True"),
        (lambda x: x - x.mean(0, keepdim=True), "dim=-1"),
        (lambda x: x.mean(-1, keepdim=True), "combine"),
        (lambda x, a=1.0: x * a.sum(-1, keepdim=True), "not a parameter"),
        (lambda x: x / x.sum(-1, True).sum(-1, True), "or another reduction"),
        (lambda x: x / x.norm(1, -1, True), "Euclidean"),
        (lambda x: x - x.max(-1, keepdim=True).values, "amax"),
    ],
)
def test_what_is_refused(function, message):
    with pytest.raises(FormulaError, match=message):
        nonlin.activation(function)


def test_what_needs_a_pointwise_activation_says_so():
    ours = nonlin.activation(poly_norm)
    for use in (
        lambda: ours.derivative(torch.ones(2)),
        ours.check,
        lambda: nonlin.gain(ours),
        lambda: nonlin.show(ours),
    ):
        with pytest.raises(ValueError, match="reduces along rows"):
            use()
    with pytest.raises(ValueError, match="do not enlarge"):
        ours(torch.ones(3), torch.ones(2, 3))


@pytest.mark.cpu_only
@pytest.mark.parametrize("function", FUNCTIONS)
def test_tritons_kernels(function):
    from support.gpus import interpreted

    given = torch.randn(3, 70), torch.rand(70), torch.tensor(0.7)
    with interpreted():
        assert_same_function(nonlin.activation(function), function, *given, twice=False)
