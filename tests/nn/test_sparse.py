"""FeedForward's sparse path against torch's own layers, and against its dense path."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import nonlin
from nonlin.bench.conditions import using_threads
from nonlin.measure.memory import allocated
from nonlin.nn import FeedForward
from support.comparing import derivatives
from support.kernels import needs_kernels
from support.sparse import quieted, sparse_up_to

pytestmark = [needs_kernels, pytest.mark.cpu_only]


@pytest.fixture
def calls(monkeypatch):
    monkeypatch.setattr("nonlin.nn.feed_forward._FEW_INPUTS", 0)  # These blocks are tiny.
    with sparse_up_to(0.5) as calls:
        yield calls


def block(activation="relu", features=24, hidden=100, **options):
    made = FeedForward(features, hidden, activation, **options)
    quieted(made.gate or made.up)
    return made


def in_torch(made, x, activate=F.relu):
    hidden = activate(made.up(x)) if made.gate is None else activate(made.gate(x)) * made.up(x)
    return made.down(hidden)


def step(made, x, run=None):
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    y = (run or made)(x)
    leaves = [x, *[each for each in made.parameters() if each.requires_grad]]
    return [y, *torch.autograd.grad(y, leaves, torch.randn(y.shape).to(y))]


def assert_close(found, expected, atol=2e-5):
    torch.testing.assert_close(found, expected, rtol=2e-5, atol=atol, check_dtype=False)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(
    ("activation", "peer"),
    [
        ("relu", F.relu),
        (nn.ReLU(), F.relu),
        ("relu2", lambda x: F.relu(x) ** 2),
        ("tanh(relu(x - 0.25))", lambda x: F.relu(x - 0.25).tanh()),
        (nonlin.softshrink.module(lambd=2.5), lambda x: F.softshrink(x, 2.5)),
    ],
)
def test_values_and_gradients_are_torchs(calls, activation, peer, gated):
    made, x = block(activation, gated=gated), torch.randn(11, 3, 24).transpose(0, 1)
    exact = copy.deepcopy(made).double()
    assert_close(step(made, x), step(exact, x.double(), lambda x: in_torch(exact, x, peer)))
    assert calls


@pytest.mark.parametrize("gated", [False, True])
def test_one_seed_gives_both_paths_one_dropout_mask(gated):
    made, x = block(dropout=0.3, gated=gated), torch.randn(3, 11, 24)
    with sparse_up_to(0.5) as calls:
        found = step(made, x)
    assert calls
    assert_close(found, step(made, x))


def test_the_path_is_chosen_call_by_call_from_size_and_density():
    made, x = block(features=256, hidden=1024), torch.randn(256, 256)
    made.up.bias.data -= 0.5

    def is_sparse(x):
        y = made(x)
        return "FromEntries" in y.grad_fn.next_functions[0][0].name()

    misleading = 9 * x
    misleading[::43] = 0  # The rows that are sampled.
    inputs = x, x[:4], 9 * x, misleading, x
    assert list(map(is_sparse, inputs)) == [True, False, False, False, True]
    with using_threads(1):
        alone = step(made, x)
    with using_threads(3):
        torch.testing.assert_close(step(made, x), alone, rtol=0, atol=0)
    assert allocated(lambda: made(x)).held - x.nbytes < 256 * 1024 * 4 / 5


def test_no_change_to_a_weight_is_missed(calls):
    made, x = block(), torch.randn(30, 24)
    changes = [
        lambda: made.down.weight.data.mul_(2),
        lambda: setattr(made.down.weight, "data", torch.randn(100, 48).T[::2]),
        lambda: made.load_state_dict(block().state_dict()),
        lambda: made.bfloat16().float(),
        lambda: (made(x).mean().backward(), torch.optim.SGD(made.parameters(), 0.1).step()),
    ]
    for change in changes:
        change()
        calls.clear()
        assert_close(step(made, x), step(made, x, lambda x: in_torch(made, x)), atol=1e-4)
        assert calls


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("number", [torch.nan, torch.inf, -torch.inf])
def test_what_is_not_finite_shows_in_its_own_token(calls, number, gated):
    made, x = block(gated=gated, dropout=0.2), torch.randn(30, 24)
    x[7, 3] = number
    assert made(x).isfinite().all(1).tolist() == [row != 7 for row in range(30)]
    assert calls


def test_a_weight_that_is_not_finite_shows_where_its_unit_is_active(calls):
    made, x = block(), torch.randn(60, 24)
    made.down.weight.data[0, 5] = torch.nan
    assert torch.equal(made(x).isnan().any(1), made.up(x)[:, 5] > 0)


def test_no_active_unit_at_all(calls):
    made, x = block(), torch.randn(30, 24)
    made.up.bias.data.fill_(-50)
    assert_close(step(made, x), step(made, x, lambda x: in_torch(made, x)))
    assert set(calls) == {0}


@pytest.mark.parametrize("frozen", ["up.weight", "up.bias", "gate.weight", "down.weight"])
def test_frozen_parameters(calls, frozen):
    made, x = block(gated=True), torch.randn(30, 24)
    made.get_parameter(frozen).requires_grad_(False)
    assert_close(step(made, x), step(made, x, lambda x: in_torch(made, x)))


def test_second_derivatives_and_batched_gradients(calls):
    made, x = block("relu2", gated=True, dropout=0.2), torch.randn(12, 24)

    def function(x, weight):
        torch.manual_seed(1)
        return torch.func.functional_call(made, {"down.weight": weight}, x)

    def results():
        found = derivatives(function, [x, made.down.weight], twice=True)
        made.eval()
        jacobian = torch.autograd.functional.jacobian(made, x, vectorize=True)
        made.train()
        return [*found, jacobian]

    found = results()
    with sparse_up_to(0) as none:
        assert_close(found, results())
    assert calls and not none


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_same_work(calls, reentrant):
    made, x = block(gated=True, dropout=0.2), torch.randn(30, 24)
    _, *expected = step(made, x)
    torch.manual_seed(1)
    y = checkpoint(made, x.requires_grad_(), use_reentrant=reentrant)
    y.backward(torch.randn(y.shape))
    found = [each.grad for each in (x, *made.parameters())]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_chunks_and_inference_mode(calls):
    made, x = block(chunk=16), torch.randn(40, 24)
    expected = step(made, x, lambda x: in_torch(made, x))
    assert_close(step(made, x), expected)
    calls.clear()
    with torch.inference_mode():
        assert_close(made(x), expected[0])
    assert len(calls) == 3


def test_changing_a_weight_before_backward_is_refused(calls):
    made = block()
    y = made(torch.randn(30, 24))
    made.down.weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


class Doubling(nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


@pytest.mark.parametrize("name", ["gate", "up", "down"])
@pytest.mark.parametrize(
    "alter",
    [
        lambda layer: layer.register_forward_hook(lambda module, args, output: 2 * output),
        lambda layer: setattr(layer, "__class__", Doubling),
        nn.utils.parametrizations.weight_norm,
    ],
)
def test_projections_that_do_more_are_called(calls, name, alter):
    made, x = block(gated=True), torch.randn(30, 24)
    alter(made.get_submodule(name))
    assert_close(step(made, x), step(made, x, lambda x: in_torch(made, x)))
    assert not calls


def test_other_dtypes_and_transforms_take_the_dense_path(calls):
    made, x = block(), torch.randn(30, 24)
    expected = in_torch(made, x)
    assert_close(torch.compile(made, backend="eager", fullgraph=True)(x), expected)
    assert_close(torch.vmap(made)(x.view(3, 10, 24)).view(30, 24), expected)
    with torch.autocast("cpu"):
        assert torch.equal(made(x), in_torch(made, x))
    for dtype in (torch.float64, torch.bfloat16):
        assert torch.equal(made.to(dtype)(x.to(dtype)), in_torch(made, x.to(dtype)))
    assert not calls
