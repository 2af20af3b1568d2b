"""Blocks that skip their silent units after `accelerate`."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import nonlin
from support.kernels import needs_kernels
from support.models import accelerated, assert_agree, assert_same, changed, results
from support.sparse import quieted, sparse_up_to

pytestmark = [needs_kernels, pytest.mark.cpu_only, pytest.mark.usefixtures("any_size")]

# Branches that are taken only after accelerating.
FLAGS = {}


@pytest.fixture
def calls():
    FLAGS.clear()
    with sparse_up_to(0.5) as calls:
        yield calls


class Squared(nn.Module):
    def forward(self, x):
        return torch.square(functional.relu(x))


class Plain(nn.Module):
    def __init__(self, act=nn.ReLU, rate=0.0):
        super().__init__()
        self.up, self.down = quieted(nn.Linear(24, 100)), nn.Linear(100, 24)
        self.act, self.drop = act(), nn.Dropout(rate)

    def forward(self, x):
        before = self.up(x.tanh() * 2)
        before = FLAGS.get("before", lambda value: value)(before)
        hidden = FLAGS.get("hidden", lambda value: value)(self.act(before))
        return x + self.down(self.drop(hidden).to(self.down.weight.dtype))


class Gated(Plain):
    def __init__(self, **options):
        super().__init__(**options)
        self.gate = quieted(nn.Linear(24, 100))

    def forward(self, x):
        return self.down(self.drop(self.act(self.gate(x)) * self.up(x)))


class UpFirst(Gated):
    def forward(self, x):
        return self.down(self.drop(self.up(x) * self.act(self.gate(x))))


class InPlace(Gated):
    def __init__(self, **options):
        super().__init__(**options)
        self.drop.inplace = True


class Functions(Gated):
    def forward(self, x):
        hidden = functional.relu(self.gate(x)) * self.up(x)
        return self.down(functional.dropout(hidden, self.drop.p, self.training))


def sequence(rate=0.0):
    up, down = quieted(nn.Linear(24, 100)), nn.Linear(100, 24)
    between = nn.ReLU(inplace=True), nn.Dropout(rate)
    return nn.Sequential(up, *between, down, nn.Dropout(rate))


BLOCKS = [
    *(Plain, Gated, UpFirst, InPlace, Functions, sequence),
    *[lambda act=act, **rate: Gated(act=act, **rate) for act in (Squared, nonlin.nn.ReLU)],
]


def rows():
    return torch.randn(3, 11, 24, requires_grad=True)


@pytest.mark.parametrize("make", BLOCKS)
def test_blocks_skip_and_compute_the_same(calls, make):
    original = make()
    model = copy.deepcopy(original)
    assert changed(nonlin.accelerate(model, inputs=rows()))[""].startswith("sparse relu")
    for training in (True, False):
        calls.clear()
        assert_agree(model, original, rows(), training)
        assert calls


@pytest.mark.parametrize("make", BLOCKS)
def test_one_seed_gives_both_paths_one_dropout_mask(calls, make):
    model, x = accelerated(make(rate=0.3)), rows()
    found = results(model, x)
    with sparse_up_to(0) as none:
        assert_same(found, results(model, x))
    assert calls and not none


@pytest.mark.parametrize("make", [Plain, Functions])
def test_dropout_that_is_left_alone_keeps_torchs_stream(calls, make):
    original = make(rate=0.3)
    model = accelerated(original, dropout=False)
    assert_agree(model, original, rows())
    assert not calls
    assert_agree(model, original, rows(), training=False)
    assert calls


@pytest.mark.parametrize(
    ("place", "detour", "skips"),
    [
        ("before", lambda before: before.mul_(2), True),
        ("before", lambda before: before - 0.5, True),
        ("before", lambda before: before + 3, False),
        ("hidden", lambda hidden: hidden + 1, False),
        ("hidden", lambda hidden: hidden * 3, True),
        ("hidden", lambda hidden: torch.cumsum(hidden, -1), False),
    ],
)
def test_a_later_branch_is_followed(calls, place, detour, skips):
    original = Plain()
    model = accelerated(original)
    FLAGS[place] = detour
    assert_agree(model, original, rows())
    assert bool(calls) == skips


@pytest.mark.parametrize("name", ["up", "act", "drop", "down"])
def test_what_a_hook_keeps_is_dense(calls, name):
    model, x, seen = accelerated(original := Plain()), rows(), []
    for each in (model, original):
        each.get_submodule(name).register_forward_hook(lambda _, args, y: seen.append((*args, y)))
        each(x)
    torch.testing.assert_close(*seen)
    assert not calls


def test_an_activation_that_has_changed_is_noticed(calls):
    original = Plain(lambda: nn.Threshold(0.0, 0.0))
    model = accelerated(original)
    assert_agree(model, original, rows())
    assert calls
    model.act.value = original.act.value = 0.5
    assert_agree(model, original, rows())


def test_checkpointing_pickling_compiling_and_restoring(calls):
    original, x = Gated(rate=0.2), rows()
    model = pickle.loads(pickle.dumps(accelerated(original)))
    gradients = []
    for run in (model, lambda x: checkpoint(model, x, use_reentrant=False)):
        torch.manual_seed(1)
        gradients.append(torch.autograd.grad(run(x).sum(), [x, *model.parameters()]))
    assert calls
    torch.testing.assert_close(*gradients, rtol=0, atol=0)
    compiled = torch.compile(model.eval(), backend="eager", fullgraph=True)
    assert torch.equal(compiled(x), original.eval()(x))
    nonlin.restore(model)
    assert (type(model), type(model.act)) == (Gated, nn.ReLU)


def test_t5_skips_until_it_gets_adapters(calls):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"vocab_size": 50, "d_model": 32, "d_ff": 96, "d_kv": 8, "num_heads": 2}
    original = transformers.T5EncoderModel(transformers.T5Config(num_layers=2, **sizes))
    model, inputs = accelerated(original), {"input_ids": torch.randint(50, (2, 9))}
    with sparse_up_to(0.9) as used:
        assert_agree(model, original, inputs, training=False)
        found = results(model, inputs)
    assert len(used) == 8  # Two layers, two modes, two passes.
    with sparse_up_to(0):
        assert_same(found, results(model, inputs))
    with sparse_up_to(0.9) as used:
        results(peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["wo"]), model), inputs)
    assert not used
