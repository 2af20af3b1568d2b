"""Blocks of projections and formulas, through `nonlin.linear` and `FeedForward`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import nonlin
from nonlin.bench.conditions import using_threads
from nonlin.measure.memory import allocated
from nonlin.nn import FeedForward
from support.comparing import assert_same_function, saved_bytes
from support.kernels import needs_kernels
from support.products import generated_products

pytestmark = [needs_kernels, pytest.mark.cpu_only]


@pytest.fixture
def products():
    with generated_products() as shapes:
        yield shapes


def operands(shape=(3, 70, 40), units=200):
    return torch.randn(shape), torch.randn(units, shape[-1]) / 6, torch.randn(units)


def results(block, x, run=None):
    """The output without gradients and with them, and those gradients."""
    leaves = [each for each in (x, *block.parameters()) if each.requires_grad]
    with torch.no_grad():
        torch.manual_seed(1)
        inferred = block(x)
    torch.manual_seed(1)
    y = (run or block)(x)
    return [inferred, y, *(torch.autograd.grad(y.square().sum(), leaves) if leaves else ())]


def assert_close(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        assert (ours - theirs).norm() <= 1e-5 * theirs.norm() + 1e-6


@pytest.mark.parametrize(
    ("activation", "peer"),
    [
        (None, lambda x: x),
        ("gelu", F.gelu),
        (nonlin.softplus, F.softplus),
        ("a = 3; x * sigmoid(a * x)", lambda x: x * torch.sigmoid(3 * x)),
        (torch.nn.Softmax(-1), torch.nn.Softmax(-1)),
    ],
)
def test_linear_is_torchs_with_an_activation(activation, peer, products):
    ours, theirs = lambda *a: nonlin.linear(*a, activation), lambda *a: peer(F.linear(*a))
    given = operands()
    assert_same_function(ours, theirs, *given)
    assert products
    assert torch.equal(ours(*given), ours(given[0].clone().requires_grad_(), *given[1:]))


@pytest.mark.parametrize("shape", [(40,), (0, 40), (2, 0, 40), (1, 1, 1, 40)])
def test_linear_takes_any_leading_dimensions(shape, products):
    x, weight, _ = operands(shape)
    assert_close([nonlin.linear(x, weight, activation="silu")], [F.silu(F.linear(x, weight))])


def test_what_the_product_does_not_take_goes_to_torch(products):
    x, weight, bias = operands()
    for other in [(x, weight[0]), (x, weight, bias[0]), (x.double(), weight.double())]:
        assert torch.equal(nonlin.linear(*other), F.linear(*other))
    with torch.autocast("cpu"):
        assert torch.equal(nonlin.linear(x, weight, bias), F.linear(x, weight, bias))
    assert torch.vmap(nonlin.linear, (0, None))(x, weight).shape == (3, 70, 200)
    for wrong in [(x, weight.T), (x, weight, bias[1:]), (x, weight.half())]:
        with pytest.raises(RuntimeError):
            nonlin.linear(*wrong)
    assert not products


def test_linear_compiles_to_one_graph(products):
    given = operands()
    function = lambda *a: nonlin.linear(*a, nonlin.gelu)  # noqa: E731
    compiled = torch.compile(function, backend="eager", fullgraph=True)
    assert_close([compiled(*given)], [F.gelu(F.linear(*given))])


def test_a_transposed_weight_gets_a_gradient_with_its_strides(products):
    x, weight, _ = operands()
    weight = weight.T.contiguous().requires_grad_()
    (found,) = torch.autograd.grad(nonlin.linear(x, weight.T).sum(), weight)
    assert found.is_contiguous()
    assert_close([found], torch.autograd.grad((x @ weight).sum(), weight))


def test_no_change_of_a_weight_is_missed(products):
    x, weight, bias = operands()
    nonlin.linear(x, weight, bias)
    weight.data.normal_()
    assert_close([nonlin.linear(x, weight, bias)], [F.linear(x, weight, bias)])


@settings(max_examples=60)
@given(
    tokens=st.sampled_from([1, 50, 193, 400]),
    hidden=st.sampled_from([7, 192, 450]),
    activation=st.sampled_from(["gelu", "relu", "fixed", "learned"]),
    gated=st.booleans(),
    bias=st.booleans(),
    dropout=st.sampled_from([0.0, 0.3]),
    engine=st.sampled_from(["generated", "generated", "onednn"]),
    trained=st.lists(st.booleans(), min_size=8, max_size=8),
)
def test_a_block_equals_its_steps_and_draws_the_same_mask(
    tokens, hidden, activation, gated, bias, dropout, engine, trained
):
    torch.manual_seed(0)
    if activation in ("fixed", "learned"):
        learn = ["beta"] * (activation == "learned")
        activation = nonlin.swish.module(beta=torch.rand(hidden), dim=-1, learn=learn)
    block, x = FeedForward(21, hidden, activation, gated, bias, dropout), torch.randn(tokens, 1, 21)
    for each, flag in zip((x, *block.parameters()), trained, strict=False):
        each.requires_grad_(flag)
    expected = results(block, x)
    with generated_products(engine) as products:
        assert_close(results(block, x), expected)
    assert products


@pytest.mark.parametrize("gated", [False, True])
def test_a_block_has_second_derivatives(gated, products):
    block = FeedForward(16, 200, gated=gated)
    names, exact = list(dict(block.named_parameters())), copy.deepcopy(block).double()

    def function_of(module):
        return lambda x, *values: torch.func.functional_call(
            module, dict(zip(names, values, strict=True)), x
        )

    inputs = torch.randn(30, 16), *block.parameters()
    assert_same_function(function_of(block), function_of(exact), *inputs)
    assert products


def test_the_gradient_of_dropout_can_be_differentiated_and_batched(products):
    block, x = FeedForward(16, 200, dropout=0.5), torch.randn(200, 16, requires_grad=True)
    y, leaves, grads = block(x), [x, *block.parameters()], torch.randn(2, 200, 16)
    expected = torch.autograd.grad(y, leaves, grads[1], retain_graph=True)
    assert_close(torch.autograd.grad(y, leaves, grads[1], create_graph=True), expected)
    batched = torch.autograd.grad(y, leaves, grads, is_grads_batched=True)
    assert_close([each[1] for each in batched], expected)


def test_threads_change_no_bit_of_a_block(products):
    block, x = FeedForward(70, 500, gated=True, bias=False, dropout=0.1), torch.randn(450, 70)
    with using_threads(1):
        expected = results(block, x)
    for threads in (2, 5, 64):
        with using_threads(threads):
            assert all(map(torch.equal, results(block, x), expected))


@pytest.mark.parametrize("gated", [False, True])
def test_inference_never_writes_the_hidden_tensor_whole(gated, products):
    block, x = FeedForward(32, 2000, gated=gated), torch.randn(1000, 32)
    with torch.no_grad(), using_threads(1):
        assert allocated(lambda: block(x)).peak < 0.15 * 1000 * 2000 * 4


@pytest.mark.parametrize("frozen", [False, True])
def test_training_keeps_the_pre_activations_and_no_more(frozen, products):
    block = FeedForward(32, 200, gated=True, dropout=0.1).requires_grad_(not frozen)
    x = torch.randn(300, 32, requires_grad=True)
    expected = 2 * 300 * 200 + 3 * 32 * 200 + (0 if frozen else x.numel())
    assert saved_bytes(lambda: block(x)) == 4 * expected


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_block_may_be_monitored(reentrant, products):
    block, x = FeedForward(16, 200, gated=True), torch.randn(50, 16, requires_grad=True)
    (expected,) = torch.autograd.grad(block(x).square().sum(), x)
    with nonlin.monitor(block, every=2):
        for _ in range(4):
            x.grad = None
            checkpoint(block, x, use_reentrant=reentrant).square().sum().backward()
            assert_close([x.grad], [expected])


def test_hooks_on_each_layer_still_run(products):
    block, x, seen = FeedForward(16, 200, gated=True), torch.randn(50, 16), []
    expected = results(block, x)
    for name, layer in block.named_children():
        with layer.register_forward_hook(lambda *_, name=name: seen.append(name)):
            assert_close(results(block, x), expected)
    assert set(seen) == {"gate", "up", "activation", "dropout", "down"}
