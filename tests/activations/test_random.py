"""Dropout, alpha dropout and the input-dependent gate. Statistical bounds are 5 deviations."""

import math

import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch.utils.checkpoint import checkpoint

import nonlin
from support.comparing import saved_bytes

N = 2**20


def mask(p=0.5, shape=(N,)):
    return nonlin.dropout(torch.ones(shape), p) != 0


def assert_uncorrelated(a, b):
    correlation = torch.corrcoef(torch.stack([a, b]).flatten(1).double())[0, 1]
    assert abs(correlation) < 5 / math.sqrt(a.numel())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("p", [1e-4, 0.1, 0.5, 0.97])
def test_rate_and_scale(p, dtype):
    y = nonlin.dropout(torch.full((N,), 3.0, dtype=dtype), p)
    assert abs((y == 0).double().mean() - p) < 5 * math.sqrt(p * (1 - p) / N)
    torch.testing.assert_close(y.unique(), torch.tensor([0, 3 / (1 - p)], dtype=dtype))


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_no_correlation_at_any_distance_or_between_calls(p):
    kept = mask(p)
    for distance in [1, 2, 3, 5, 8, 16, 32, 768, 1024, 3072, 2**16, 2**19]:
        assert_uncorrelated(kept[:-distance], kept[distance:])
    for _ in range(8):
        assert_uncorrelated(kept, mask(p))


def test_every_pattern_of_neighbours_is_as_likely():
    for along in (mask(shape=(N, 8)), mask(shape=(8, N)).T):
        patterns = (along * 2 ** torch.arange(8)).sum(1)
        assert 1e-6 < stats.chisquare(patterns.bincount().cpu()).pvalue < 1 - 1e-6


def test_each_position_is_fair_over_many_small_calls():
    counts = sum(mask(shape=(64,)).int() for _ in range(4000))
    assert 1e-6 < stats.chi2.sf(((counts - 2000) ** 2 / 1000).sum().item(), 64) < 1 - 1e-6


def test_a_seed_gives_one_mask_at_any_thread_count():
    before, masks = torch.get_num_threads(), []
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        masks.append(mask())
    torch.set_num_threads(before)
    assert all(torch.equal(each, masks[0]) for each in masks)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.permute(2, 0, 1),
        lambda x: x[..., :3],
        lambda x: x[::2, :, 1::2].mT,
    ],
)
def test_backward_regenerates_the_mask_for_a_gradient_of_any_layout(view, inplace):
    x = view(torch.rand(6, 50, 70) + 1).requires_grad_()
    y = nonlin.dropout(x.clone(), 0.3, inplace=inplace)
    assert y.stride() == x.clone().stride()
    grad_output = torch.rand(x.shape[::-1]).permute(2, 1, 0)
    for create_graph in (False, True):
        (found,) = torch.autograd.grad(
            y, x, grad_output, retain_graph=True, create_graph=create_graph
        )
        torch.testing.assert_close(found, grad_output * y / x)


def test_a_differentiable_backward_has_the_same_mask_in_16_bits():
    x = torch.ones(100_000, dtype=torch.bfloat16, requires_grad=True)
    y = nonlin.dropout(x, 0.3)
    assert torch.equal(torch.autograd.grad(y.sum(), x, create_graph=True)[0], y)


def test_nothing_is_saved(pytestconfig):
    seeds = 0 if pytestconfig.getoption("device") == "cpu" else 8  # On a GPU they are tensors.
    x = torch.ones(1000, requires_grad=True)
    assert saved_bytes(lambda: nonlin.dropout(x, 0.1)) == seeds
    assert saved_bytes(lambda: nonlin.alpha_dropout(x, 0.1, training=True)) == seeds


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_sees_the_same_mask(reentrant):
    x = torch.ones(5000, requires_grad=True)
    y = checkpoint(lambda x: nonlin.dropout(x, 0.5).square(), x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, 2 * y)


def test_the_edges_are_torchs():
    x = torch.randn(100)
    assert nonlin.dropout(x, 0.0) is x
    assert nonlin.nn.Dropout(0.5).eval()(x) is x
    assert not nonlin.dropout(x, 1.0).any()
    assert nonlin.dropout(torch.full((100,), math.nan)).isnan().all()
    with pytest.raises(ValueError, match="between 0 and 1"):
        nonlin.dropout(x, 1.5)


def test_alpha_dropout_has_torchs_two_values_and_keeps_the_moments():
    ones = torch.ones(1000)
    found, expected = (space.alpha_dropout(ones, 0.2, True).unique() for space in (nonlin, F))
    torch.testing.assert_close(found, expected)
    y = nonlin.nn.AlphaDropout(0.2)(torch.randn(N))
    assert abs(y.mean()) < 5 / math.sqrt(N)
    assert abs(y.var() - 1) < 5 * math.sqrt(2 / N)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("probability", "mean"),
    [("normal", F.gelu), ("logistic", F.silu), ("x / 6 + 0.5", F.hardswish)],
)
def test_the_gates_mean_is_the_activation(probability, mean, dtype):
    points, draws = torch.linspace(-4, 4, 17, dtype=dtype), 40_000
    gate = nonlin.nn.StochasticGate(probability)
    x = points.repeat(draws, 1).requires_grad_()
    y = gate(x)
    assert ((y.mean(0) - mean(points)).abs() <= 5 * points.abs() / 2 / math.sqrt(draws)).all()
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0] * x, y)
    torch.testing.assert_close(gate.eval()(points), mean(points))


def test_compiled_without_a_graph_break():
    block = torch.nn.Sequential(nonlin.nn.Dropout(0.5), nonlin.nn.StochasticGate())
    y = torch.compile(block, fullgraph=True, backend="aot_eager")(torch.full((9999,), 50.0))
    assert y.unique().tolist() == [0, 100]
