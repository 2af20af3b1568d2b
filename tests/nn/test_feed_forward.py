"""FeedForward against the same block in plain torch, and what it holds for backward."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import nonlin
from nonlin.measure.memory import allocated
from nonlin.nn import FeedForward

both_kinds = pytest.mark.parametrize("gated", [False, True])


def plain(block, activation):
    if block.gate is None:
        return lambda x: block.down(activation(block.up(x)))
    return lambda x: block.down(activation(block.gate(x)) * block.up(x))


def results(run, block, x):
    torch.manual_seed(1)
    y = run(x)
    return y, *torch.autograd.grad(y.float().square().sum(), [x, *block.parameters()])


@pytest.fixture
def x():
    return torch.randn(3, 20, 24, requires_grad=True)


@both_kinds
@pytest.mark.parametrize("chunk", [None, 7])
@pytest.mark.parametrize("name", ["gelu", "silu", "relu"])
def test_equals_the_plain_block(name, chunk, gated, x):
    block = FeedForward(24, activation=name, gated=gated, chunk=chunk)
    expected = results(plain(block, getattr(F, name)), block, x)
    torch.testing.assert_close(results(block, block, x), expected)


def test_default_widths_give_equal_parameter_counts():
    blocks = [FeedForward(768, gated=gated, bias=False, device="meta") for gated in (False, True)]
    assert [block.up.out_features for block in blocks] == [3072, 2048]
    assert list(blocks[1].state_dict()) == ["gate.weight", "up.weight", "down.weight"]


@both_kinds
def test_dropout_is_the_same_fused_and_step_by_step(gated, x):
    block = FeedForward(24, gated=gated, dropout=0.3)
    fused, seen = results(block, block, x), []
    block.dropout.register_forward_hook(lambda *arguments: seen.append(arguments[2]))
    torch.testing.assert_close(fused, results(block, block, x))
    assert 0.25 < (seen[0] == 0).float().mean() < 0.35


@both_kinds
def test_a_learned_activation_and_a_foreign_module(gated, x):
    swish = nonlin.swish.module(learn="beta", channels=40, dim=-1)
    for activation, peer in [
        (swish, lambda h: h * torch.sigmoid(swish.beta * h)),
        (torch.nn.Tanh(), torch.tanh),
    ]:
        block = FeedForward(24, 40, activation, gated)
        torch.testing.assert_close(results(block, block, x), results(plain(block, peer), block, x))


@both_kinds
@pytest.mark.parametrize(("chunk", "dropout"), [(None, 0.0), (None, 0.1), (64, 0.1)])
def test_holds_only_the_pre_activations_or_nothing(chunk, dropout, gated):
    block = FeedForward(32, 512, gated=gated, dropout=dropout, chunk=chunk)
    x = torch.randn(256, 32, requires_grad=True)
    y, memory = block(x), allocated(lambda: block(x), device=x.device.type)
    hidden_tensors = (memory.held - y.nbytes) / (256 * 512 * 4)
    assert hidden_tensors == pytest.approx(0 if chunk else 1 + gated, abs=0.1)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_under_autocast_changes_no_gradient(reentrant, x):
    block = FeedForward(24, gated=True, dropout=0.2)

    def gradients(run):
        block.zero_grad()
        torch.manual_seed(1)
        with torch.autocast(x.device.type, torch.bfloat16):
            y = run(x)
        y.float().square().sum().backward()
        return [parameter.grad for parameter in block.parameters()]

    found = gradients(lambda x: checkpoint(block, x, use_reentrant=reentrant))
    torch.testing.assert_close(found, gradients(block), rtol=0, atol=0)


@both_kinds
def test_double_backward_through_the_recomputed_tensor(gated, x):
    block = FeedForward(24, gated=gated)

    def penalty_gradients(run):
        (slope,) = torch.autograd.grad(run(x).square().sum(), block.down.weight, create_graph=True)
        return torch.autograd.grad(slope.square().mean(), [x, block.up.weight])

    torch.testing.assert_close(penalty_gradients(block), penalty_gradients(plain(block, F.gelu)))


@both_kinds
@pytest.mark.parametrize("chunk", [None, 32])
def test_compiles_without_a_graph_break(chunk, gated, x):
    torch.compiler.reset()
    block = FeedForward(24, gated=gated, chunk=chunk)
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(results(compiled, block, x), results(block, block, x))


def test_copies_are_independent(x):
    block = FeedForward(24, activation="x * tanh(x)", gated=True)
    for twin in (copy.deepcopy(block), pickle.loads(pickle.dumps(block))):
        assert torch.equal(twin(x), block(x))
        assert twin.up.weight.data_ptr() != block.up.weight.data_ptr()


def test_no_tokens():
    for chunk in (None, 4):
        assert FeedForward(8, chunk=chunk)(torch.ones(2, 0, 8)).shape == (2, 0, 8)


@pytest.mark.parametrize("argument", ["hidden", "chunk"])
def test_a_bad_size_is_named(argument):
    with pytest.raises(ValueError, match=argument):
        FeedForward(8, **{argument: 0})


@both_kinds
def test_a_subclass_of_an_activation_module_has_its_own_forward_run(gated, x):
    class Shifted(nonlin.nn.Swish):
        def forward(self, input):
            return super().forward(input) + 1

    block = FeedForward(24, activation=Shifted(), gated=gated)
    torch.testing.assert_close(block(x), plain(block, lambda h: F.silu(h) + 1)(x))


def test_chunks_under_torch_func(x):
    block = FeedForward(24, chunk=7)
    (expected,) = torch.autograd.grad(plain(block, F.gelu)(x).sum(), x)
    torch.testing.assert_close(torch.func.grad(lambda x: block(x).sum())(x), expected)
    torch.testing.assert_close(torch.autograd.grad(torch.vmap(block)(x).sum(), x)[0], expected)


@pytest.mark.parametrize("last", [nonlin.nn.GLU(), nonlin.nn.Maxout()], ids=["glu", "maxout"])
def test_fx_traces_a_block_and_a_unit_after_it(last, x):
    model = torch.nn.Sequential(FeedForward(24), last)
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(x), model(x))


def test_channels_must_lie_along_the_hidden_units():
    with pytest.raises(ValueError, match="dim=-1"):
        FeedForward(8, 32, nonlin.swish.module(learn="beta", channels=32))


def test_sizes_and_values_may_be_numpy_scalars():
    module = nonlin.swish.module(learn="beta", channels=np.int64(6), dim=-1, beta=np.float32(2))
    block = nonlin.nn.FeedForward(np.int64(4), np.int32(6), module, chunk=np.int64(2))
    x = torch.randn(5, 4)
    hidden = block.up(x)
    torch.testing.assert_close(block(x), block.down(hidden * torch.sigmoid(2 * hidden)))
