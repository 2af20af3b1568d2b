"""Activations are found however they are written, and their figures equal those of plain hooks."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import nonlin
from nonlin.health import histogram
from nonlin.ops.observing import is_observed
from nonlin.workloads import demo
from support.models import rows, stack

pytestmark = pytest.mark.cpu_only


class Calling(nn.Module):
    def __init__(self, function, first=None):
        super().__init__()
        self.first, self.function = first or nn.Linear(8, 16), function

    def forward(self, x):
        return self.function(self.first(x))


@pytest.mark.parametrize(
    ("function", "name", "activation"),
    [
        (nn.ReLU(inplace=True), "function", "relu"),
        (nn.PReLU(16), "function", "prelu"),
        (nn.RReLU(0.01, 0.01), "function", "leaky_relu"),
        (nn.GLU(), "function", "sigmoid"),
        (demo.TanhGELU(), "function", "gelu_tanh"),
        (nonlin.nn.SiLU(inplace=True), "function", "silu"),
        (nonlin.snake.module(learn=["alpha"], channels=16), "function", "snake"),
        (F.gelu, "gelu", "gelu"),
        (torch.Tensor.tanh_, "tanh", "tanh"),
        (lambda x: torch.sigmoid(input=x), "sigmoid", "sigmoid"),
        (lambda x: x.clamp(min=0), "clamp", "relu"),
        (lambda x: torch.sin(30 * x), "sin", "sin(x)"),
        (lambda x: x * torch.sigmoid(x), "silu", "silu"),
        (lambda x: x.mul_(x.sigmoid()), "silu", "silu"),
        (lambda x: x * F.softplus(x).tanh(), "mish", "mish"),
        (lambda x: F.relu(x, inplace=True).square(), "relu2", "relu2"),
        (lambda x: F.dropout(0.5 * x * (1 + torch.erf(x / 2**0.5)), 0.0), "gelu", "gelu"),
        (lambda x: torch.where(x > 0, x, x.exp() - 1).flatten(1), "elu", "elu"),
        (nonlin.mish, "mish", "mish"),
        (lambda x: nonlin.elu(x.double()), "elu", "elu"),
        (lambda x: nonlin.swiglu(x, layout="first"), "silu", "silu"),
        (lambda x: nonlin.geglu(*x.chunk(2, -1)), "gelu", "gelu"),
        (lambda x: checkpoint(F.silu, x, use_reentrant=False), "silu", "silu"),
    ],
)
def test_every_way_of_writing_one(function, name, activation):
    model, x = Calling(function), torch.randn(64, 8)
    (layer,) = nonlin.diagnose(model, [x]).layers
    assert (layer.name, layer.activation, layer.samples) == (name, activation, 64)
    assert layer.gradient_norm == pytest.approx(1, rel=0.1)


@pytest.mark.parametrize(
    "function",
    [nonlin.nn.Dropout(), nonlin.nn.LayerNorm(16), nonlin.identity, lambda x: x.mean(0).sin()],
)
def test_what_is_no_activation(function):
    report = nonlin.diagnose(Calling(function), [torch.randn(64, 8)])
    assert (report.layers, report.verdict) == ([], "not enough data")


@pytest.mark.parametrize("inplace", [False, True])
def test_a_formula_written_inline_has_the_figures_of_its_module(inplace):
    inline = Calling(lambda x: x.mul_(x.sigmoid()) if inplace else x * x.sigmoid())
    x = torch.randn(64, 8)
    found, expected = (
        nonlin.diagnose(each, [x]).layers[0].to_dict() | {"name": "", "module": ""}
        for each in (inline, Calling(nn.SiLU(), inline.first))
    )
    assert found == expected


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"proj_size": 3, "bias": False}),
        (nn.LSTM, {"bidirectional": True, "batch_first": True}),
        (nn.GRU, {"bidirectional": True}),
        (nn.RNN, {"nonlinearity": "relu"}),
    ],
)
def test_the_gates_of_a_recurrent_layer_get_torchs_hidden_states(kind, options, packed):
    class Twice(nn.Module):
        """Its upper layer computes what the second layer of `both` does, from torch's states."""

        def __init__(self):
            super().__init__()
            self.both, self.lower = kind(4, 5, 2, **options), kind(4, 5, **options)
            self.upper = kind(self.both.weight_ih_l1.shape[1], 5, **options)
            for name, weight in self.both.named_parameters():
                setattr(self.upper if "l1" in name else self.lower, name.replace("1", "0"), weight)

        def forward(self, x):
            if packed:
                x = nn.utils.rnn.pack_padded_sequence(x, [8, 8, 7, 5, 4, 4, 3, 2])
            return self.both(x)[1], self.upper(self.lower(x)[0])[1]

    layers = {each.name: each for each in nonlin.diagnose(Twice(), torch.randn(8, 8, 4)).layers}
    second = [name for name in layers if "_l1" in name]
    assert second and layers[second[0]].samples == (41 if packed else 64)
    for name in second:
        expected = layers[name.replace("both", "upper").replace("_l1", "_l0")]
        assert layers[name].input_std == pytest.approx(expected.input_std, rel=1e-4)


def test_a_shared_module_is_a_site_for_each_call():
    shared = nn.ReLU()
    model = nn.Sequential(nn.Linear(4, 6), shared, nn.Linear(6, 9), shared)
    layers = nonlin.diagnose(model, [torch.randn(40, 4)] * 2).layers
    assert [(each.name, each.units, each.samples) for each in layers] == [
        ("1", 6, 80),
        ("1#2", 9, 80),
    ]


@pytest.mark.parametrize("make", ["gated", "demo", "feed forward"])
def test_acceleration_and_compiling_change_no_figure(make):
    model, x = {
        "gated": lambda: (stack(), rows()),
        "demo": lambda: (demo.Transformer(depth=1), torch.randint(99, (2, 128))),
        "feed forward": lambda: (nonlin.nn.FeedForward(16, gated=True), torch.randn(64, 16)),
    }[make]()
    fast = copy.deepcopy(model)
    nonlin.accelerate(fast)
    fast.compile(backend=lambda *_: pytest.fail("it was compiled"))
    expected, found = (nonlin.diagnose(each, [x]).layers for each in (model, fast))
    assert expected and [each.name for each in found] == [each.name for each in expected]
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.input_std == pytest.approx(theirs.input_std, rel=1e-4)
        assert ours.firing_rate == pytest.approx(theirs.firing_rate, abs=1e-3)


@settings(max_examples=10)
@given(st.integers(0, 99), st.integers(1, 5), st.floats(-2, 1), st.booleans())
def test_figures_equal_those_worked_out_by_hand(seed, pieces, bias, convolutional):
    torch.manual_seed(seed)
    first = nn.Conv1d(8, 16, 1) if convolutional else nn.Linear(8, 16)
    first.bias.data += bias + torch.linspace(-3, 0, 16)
    data = torch.randn(60, 8, 5) if convolutional else torch.randn(60, 5, 8)
    model = Calling(nn.ReLU(inplace=True), first)
    (layer,) = nonlin.diagnose(model, data.chunk(pieces), lambda y: (y * y).sum() / 2).layers

    x = first(data).detach().movedim(1 if convolutional else -1, -1).flatten(0, 1)
    y = x.relu()
    assert (layer.units, layer.samples) == (16, 300)
    assert (layer.input_mean, layer.input_std) == pytest.approx(
        (x.mean().item(), x.std(correction=0).item()), 1e-4
    )
    assert layer.firing_rate == pytest.approx((x > 0).float().mean())
    assert layer.silent == (x <= 0).all(0).float().mean()
    assert layer.dormant == (y.mean(0) <= 0.025 * y.mean()).float().mean()
    assert layer.output_rms == pytest.approx(y.square().mean().sqrt().item(), 1e-4)
    # Under this loss the gradient is the output.
    assert layer.gradient_norm == pytest.approx(y.norm().item() / pieces**0.5, 1e-4)


def test_a_unit_that_fires_once_outside_the_sample_is_not_silent():
    x = -torch.ones(5000, 512)
    x[torch.randperm(5000)[:256], torch.arange(256)] = 1
    assert nonlin.diagnose(nn.ReLU(), [x]).layers[0].silent == 0.5


def test_saturation_follows_a_users_own_derivative():
    x = 4 * torch.randn(100, 10)
    (layer,) = nonlin.diagnose(nonlin.get("atan(2 * x)").module(), [x]).layers
    assert layer.saturation == pytest.approx((2 / (1 + 4 * x * x) < 0.2).float().mean())
    assert nonlin.diagnose(nn.ReLU6(), [x]).layers[0].saturation == pytest.approx(
        (x >= 6).float().mean()
    )


@settings(max_examples=20)
@given(st.integers(-30, 30), st.floats(-3, 3))
def test_quantiles_at_any_scale(exponent, shift):
    values = ((np.random.default_rng(0).normal(size=5000) + shift) * 10.0**exponent).astype("f")
    found = histogram.quantiles(histogram.count(values), [0.01, 0.5, 0.99])
    expected = np.quantile(values, [0.01, 0.5, 0.99])
    np.testing.assert_allclose(found, expected, rtol=0.07, atol=0.01 * 10.0**exponent)


class Encoder(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.batch_first = batch_first
        layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=batch_first)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first)

    def forward(self, x, mask=None):
        x = x if self.batch_first else x.transpose(0, 1)
        return self.encoder(x, src_key_padding_mask=mask)


@pytest.mark.parametrize("batch_first", [True, False])
def test_padding_is_left_out(batch_first):
    model, x, lengths = (
        Encoder(batch_first).eval(),
        torch.randn(8, 8, 8),
        torch.arange(1, 9).flip(0),
    )
    padding = torch.arange(8) >= lengths.roll(3)[:, None]
    one_by_one = [row[None, ~pad] for row, pad in zip(x, padding, strict=True)]
    expected = nonlin.diagnose(model, one_by_one).layers
    found = nonlin.diagnose(model, [(x.masked_fill(padding[..., None], 50), padding)]).layers
    assert [each.samples for each in found] == [36, 36]
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.input_std == pytest.approx(theirs.input_std, rel=1e-4)
        assert (ours.firing_rate, ours.silent) == (theirs.firing_rate, theirs.silent)


def test_a_decoder_does_not_take_its_encoders_mask():
    from transformers import T5Config, T5Model

    config = T5Config(vocab_size=20, d_model=8, d_kv=4, d_ff=16, num_layers=1, num_heads=2)
    model, ids, mask = T5Model(config), torch.randint(20, (4, 10)), torch.ones(4, 10).tril(5)
    batch = {"input_ids": ids, "attention_mask": mask, "decoder_input_ids": ids}
    assert [each.samples for each in nonlin.diagnose(model, [batch]).layers] == [30, 40]
    batch["decoder_attention_mask"] = mask.tril(1)
    assert [each.samples for each in nonlin.diagnose(model, [batch]).layers] == [30, 14]


def test_observing_is_seen_only_while_it_lasts():
    seen = []
    model = Calling(lambda x: seen.append(is_observed()) or x)
    nonlin.diagnose(model, [torch.randn(2, 8)])
    model(torch.randn(2, 8))
    assert seen == [True, False]
