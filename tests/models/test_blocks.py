import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional

import nonlin
from support.models import (
    WIDTH,
    Functional,
    Gated,
    accelerated,
    assert_agree,
    assert_same,
    changed,
    held,
    kernel_nodes,
    module_of,
    results,
    rows,
    stack,
    why,
)

OUTPUT_BYTES, HIDDEN_BYTES = 64 * WIDTH * 4, 64 * 96 * 4

any_size = pytest.mark.usefixtures("any_size")


class Packed(Gated):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, 192)
        del self.gate

    def forward(self, x):
        gate, up = self.up(x).chunk(2, dim=-1)
        return self.down(up * self.act(gate))


class UsedTwice(Gated):
    def forward(self, x):
        gate = self.act(self.gate(x))
        return self.down(gate * self.up(x) + gate)


class Overwritten(Gated):
    def forward(self, x):
        before = self.gate(x)
        gate = self.act(before)
        before.zero_()
        return self.down(gate * self.up(x))


class Switched(Gated):
    adds = False

    def forward(self, x):
        gate = self.act(self.gate(x))
        return self.down(torch.add(gate, 1) if self.adds else gate * self.up(x))


@any_size
@pytest.mark.parametrize("make", [Gated, Packed, Functional, lambda: Gated(nn.ReLU())])
def test_a_gated_block_is_one_kernel_and_holds_two_hidden_tensors(make):
    twin = accelerated(original := make())
    assert len(kernel_nodes(twin(rows()))) == 1
    assert_agree(twin, original, rows())
    # The runner's copy of the input, and the output.
    assert held(twin, rows()) == 2 * HIDDEN_BYTES + 2 * OUTPUT_BYTES


@any_size
@pytest.mark.parametrize("make", [UsedTwice, Overwritten])
def test_a_product_that_is_no_plain_gate_keeps_its_result(make):
    twin, x = accelerated(original := make()), rows()
    with torch.no_grad():
        torch.testing.assert_close(twin(x), original(x))


@any_size
def test_a_branch_that_was_never_seen_keeps_its_result(monkeypatch):
    twin = accelerated(original := Switched())
    monkeypatch.setattr(Switched, "adds", True)
    assert_agree(twin, original, rows())


@any_size
def test_a_hook_added_later_sees_and_replaces_the_activations_output():
    twin = accelerated(original := Gated())
    for model in (twin, original):
        model.act.register_forward_hook(lambda _, args, out: out + torch.is_tensor(out))
    assert_agree(twin, original, rows())


@any_size
def test_recomputing_dropout_gives_the_gradients_of_storing_it():
    model, x = accelerated(stack(0.3)), rows()
    with torch.autograd.graph.save_on_cpu():  # Hooked tensors are never released.
        expected = results(model, x)
    assert_same(results(model, x), expected, tolerance=0)
    # Five pre-activations. The input, the output, and what each of three norms was given.
    # And a copy of the weight of the two norms whose results are recomputed.
    weights = 2 * WIDTH * 4
    assert held(model, x) == pytest.approx(5 * HIDDEN_BYTES + 5 * OUTPUT_BYTES + weights, abs=200)


@any_size
def test_dropout_keeps_its_distribution_and_the_report_owns_up_to_the_stream():
    report = nonlin.accelerate(module := nn.Dropout(0.25))
    assert report.changes_random_stream and "random stream" in str(report)
    ones = torch.ones(2**16)
    assert module(ones).unique().tolist() == pytest.approx([0, 4 / 3])
    assert module(ones).mean().item() == pytest.approx(1, abs=0.01)
    assert module.eval()(ones) is ones


@any_size
def test_dropout_can_be_left_with_torchs_stream():
    twin = accelerated(original := stack(0.3))
    report = nonlin.accelerate(twin, dropout=False)
    assert not report.changes_random_stream
    assert "left alone" in why(report)["0.block.drop"]
    assert_agree(twin, original, rows())


@any_size
@pytest.mark.parametrize("mask", ["none", "causal", "boolean", "additive"])
def test_attention_with_a_vanishing_rate_is_torchs(mask):
    inputs = [torch.randn(2, 3, length, 8, requires_grad=True) for length in (5, 7, 7)]
    allowed = (torch.rand(2, 1, 5, 7) < 0.7).index_fill(2, torch.tensor(0), False)
    masks = {"boolean": allowed, "additive": torch.randn(5, 7)}
    options = {"attn_mask": masks.get(mask), "is_causal": mask == "causal", "scale": 0.3}
    attend = functools.partial(functional.scaled_dot_product_attention, dropout_p=1e-9, **options)
    result = accelerated(module_of(lambda self, *inputs: attend(*inputs)))(*inputs)
    assert kernel_nodes(result)
    expected = functional.scaled_dot_product_attention(*inputs, **options)
    torch.testing.assert_close(result, expected)
    gradients = [torch.autograd.grad(each.square().sum(), inputs) for each in (result, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@any_size
@pytest.mark.parametrize("norm_first", [False, True])
def test_the_encoder_layer_gains_in_training_and_keeps_its_fast_path(norm_first, monkeypatch):
    original = nn.TransformerEncoderLayer(
        WIDTH, 4, 96, 0.0, "gelu", batch_first=True, norm_first=norm_first
    )
    twin, x = copy.deepcopy(original), rows()
    assert changed(nonlin.accelerate(twin))[""] == "gelu"
    assert_agree(twin, original, x)
    assert held(twin, x) <= held(original, x) - HIDDEN_BYTES - OUTPUT_BYTES
    monkeypatch.setattr(torch, "_transformer_encoder_layer_fwd", lambda *_: "the fast path")
    with torch.no_grad():
        assert twin.eval()(x) == "the fast path"


def test_small_inputs_run_the_original_code():
    twin, x = accelerated(original := stack(0.3)), rows()[:1]
    assert not kernel_nodes(twin(x))
    assert_same(results(twin, x), results(original, x), tolerance=0)
