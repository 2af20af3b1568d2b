"""Stacked networks train as each would alone, and on equal terms."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from sklearn.metrics import balanced_accuracy_score
from torch import nn

import nonlin
from nonlin.bench.studies import plain_loop
from nonlin.studies import adam
from nonlin.studies.candidate import as_candidates, candidate
from nonlin.studies.dataset import make_dataset
from nonlin.studies.stack import LayerSizes, initial_weights
from nonlin.studies.table_task import TableTask, _balanced
from nonlin.studies.task import Run, block_scores
from support.studies import QUICK, blobs

pytestmark = pytest.mark.cpu_only


class SwiGLU(nn.Module):
    def forward(self, x):
        gate, up = x.chunk(2, -1)
        return F.silu(gate) * up


@pytest.mark.parametrize(
    ("peers", "hidden"),
    [
        ({"gelu": nn.GELU, "tanh": nn.Tanh}, (32, 16)),
        ({"swiglu": SwiGLU, "gated silu": SwiGLU}, (32, 16)),
        ({"prelu": nn.PReLU, "relu": nn.ReLU}, 32),
    ],
)
def test_a_stack_gives_the_results_of_a_plain_torch_loop(peers, hidden):
    task = TableTask(make_dataset(*load_digits(return_X_y=True)), hidden, steps=40)
    candidates = as_candidates(list(peers))
    runs = [Run(each, seed, lr) for each in candidates for seed, lr in [(0, 0.01), (3, 0.002)]]
    for run, result in zip(runs, task.train(runs), strict=True):
        curve, accuracy = plain_loop(task, run, peers[run.candidate.name]())
        assert [loss for _, loss in result.curve] == pytest.approx(curve, rel=1e-4)
        assert np.mean(result.test) == pytest.approx(accuracy, abs=1e-12)


def test_a_brief_heat_compiles_nothing_and_scores_as_its_kernels_do():
    task = TableTask(make_dataset(*blobs()), 8, steps=30, metric="log_loss")
    learned = candidate("learned b = 0.7; sigmoid(b * x) * atan(x)")
    (first_round,) = task.train([Run(learned, 0, 0.03, tested=False)])
    assert not learned.activation.formula.plans
    (final,) = task.train([Run(learned, 0, 0.03)])
    assert learned.activation.formula.plans
    assert first_round.validation == pytest.approx(final.validation, rel=1e-4)


@pytest.mark.parametrize("has_kernels", [True, False])
def test_adam_is_torchs_at_each_networks_rate(has_kernels, monkeypatch):
    monkeypatch.setattr(adam, "uses_kernel", lambda *tensors: has_kernels)
    lrs, stacked = torch.tensor([[0.1], [0.003]]), torch.randn(2, 77, requires_grad=True)
    rows = [row.detach().clone().requires_grad_() for row in stacked]
    ours = adam.StackedAdam([(stacked, lrs)], steps=9)
    theirs = torch.optim.Adam([{"params": rows[i], "lr": lrs[i].item()} for i in range(2)])
    schedule = torch.optim.lr_scheduler.LinearLR(theirs, 1, 0, 9)
    for _ in range(9):
        ours.step(stacked.sin().sum())
        theirs.zero_grad()
        torch.stack(rows).sin().sum().backward()
        theirs.step()
        schedule.step()
    torch.testing.assert_close(stacked, torch.stack(rows))


@settings(max_examples=50)
@given(st.integers(1, 300), st.lists(st.integers(64, 300), min_size=1, max_size=4))
def test_a_gated_network_has_the_parameters_of_a_plain_one(inputs, hidden):
    def counted(shape):
        return sum(nn.Linear(c, r, device="meta").weight.numel() + r for r, c in shape.matrices)

    plain = LayerSizes(inputs, tuple(hidden), 3)
    assert counted(plain.as_gated()) == pytest.approx(counted(plain), rel=0.02)


def test_activations_share_a_seeds_draws_and_get_their_own_gains():
    shape = LayerSizes(10, (300, 300), 2)
    relu, tanh = (initial_weights(shape, Run(candidate(n), 7, 0.1)) for n in ("relu", "tanh"))
    assert torch.equal(relu[0], tanh[0])
    torch.testing.assert_close(relu[1] / 1.41421, tanh[1] / 1.59254, rtol=1e-5, atol=0)
    assert relu[1].std() == pytest.approx((2 / 300) ** 0.5, rel=0.01)


@given(st.lists(st.floats(-9, 9), min_size=1, max_size=70))
def test_the_blocks_mean_is_that_of_the_whole(values):
    blocks = block_scores(torch.tensor(values, dtype=torch.float64))
    assert blocks.mean().item() == pytest.approx(np.mean(values), abs=1e-9)


def test_every_way_to_give_an_activation():
    def ramp(x):
        return x.relu()

    plain = [
        "ReLU",
        nonlin.relu,
        "relu(x)",
        ramp,
        nn.ReLU(),
        nonlin.leaky_relu.module(negative_slope=0),
    ]
    gated = ["reglu", "gated relu", nonlin.reglu, nonlin.relu.gated]
    report = nonlin.compare(*blobs(), activations=plain + gated, **QUICK)
    assert len(set(report.ranking)) == 10
    assert (
        sorted(len([e for e in report.entries if e.curve == c.curve]) for c in report.entries)
        == [4] * 4 + [6] * 6
    )


def test_a_learned_parameter_trains_and_is_counted():
    named = {"fixed": "swish", "text": "learned swish", "module": nonlin.nn.Swish(learn="beta")}
    entries = {e.name: e for e in nonlin.compare(*blobs(), activations=named, **QUICK).entries}
    assert entries["text"].curve == entries["module"].curve != entries["fixed"].curve
    assert entries["text"].parameters == entries["fixed"].parameters + 1 == 4 * 8 + 9 * 2 + 1


def test_a_diverged_network_is_counted_and_leaves_its_neighbours_alone():
    x, _ = blobs()
    options = QUICK | {"activations": ["relu", "exp(x)"], "hidden": (8, 8)}
    calm = nonlin.compare(x, x[:, 0] + 0.01, **options)
    wild = nonlin.compare(x, x[:, 0] + 0.01, **options | {"lrs": [0.01, 1e4]})
    assert [each.diverged_by_lr[1] for each in wild.entries] == [2, 2]
    assert wild.entries[0].test == pytest.approx(calm.entries[0].test, rel=1e-4)
    assert "NaN" not in wild.to_json()


def test_the_callers_modes_and_random_state_are_neither_used_nor_changed():
    options = QUICK | {"activations": ["relu", "tanh"]}
    expected = nonlin.compare(*blobs(), **options).entries[0].curve
    state = torch.manual_seed(5).get_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert nonlin.compare(*blobs(), **options).entries[0].curve == expected
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activations": "relu"}, "number of activations"),
        ({"activations": ["relu", "gleu"]}, "Did you mean 'gelu'"),
        ({"activations": ["relu", 3]}, "got 3"),
        ({"activations": ["relu", "threshold"]}, "no default for threshold"),
        ({"activations": ["relu", "learned tanh"]}, "no parameter to learn"),
        ({"activations": ["relu", "log(x)"]}, "no finite mean"),
        ({"activations": ["relu", nonlin.nn.Swish(learn="beta", channels=4)]}, "each channel"),
        ({"seeds": 1}, "seeds must be a whole number from 2"),
        ({"lrs": [0.1, -1]}, "positive numbers"),
        ({"hidden": []}, "hidden layers"),
        ({"metric": "r2"}, "accuracy, log_loss"),
        ({"epochs": 3}, "takes no 'epochs'.*steps"),
    ],
)
def test_a_bad_argument_is_named_before_any_training(options, message, trained):
    with pytest.raises(ValueError, match=message):
        nonlin.compare(*blobs(), **options)
    assert not trained


@pytest.mark.filterwarnings("ignore:y_pred contains classes", "ignore:A single label")
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=40))
def test_balanced_accuracy_is_scikit_learns(pairs):
    y, predicted = torch.tensor(pairs).T
    found = _balanced((y == predicted).double()[None], y).mean().item()
    assert found == pytest.approx(balanced_accuracy_score(y, predicted), abs=1e-12)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=50))
def test_blocks_of_unequal_groups_keep_the_mean_and_add_no_spread(sizes):
    groups = torch.repeat_interleave(torch.tensor(sizes))
    assert block_scores(groups, groups).mean() == pytest.approx(groups.double().mean())
    assert block_scores(torch.ones(len(groups)), groups).tolist() == [1] * min(20, len(sizes))
