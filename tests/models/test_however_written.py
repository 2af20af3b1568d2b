"""With the shipped thresholds, inline code holds no more than the modules that compute the same."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nonlin
from support.models import accelerated, assert_agree, held, module_of

WIDTH, HIDDEN, TOKENS = 256, 512, 512
ROW_BYTES, HIDDEN_BYTES = TOKENS * WIDTH * 4, TOKENS * HIDDEN * 4

pytestmark = pytest.mark.cpu_only


def block(forward, **more):
    layers = {name: nn.Linear(WIDTH, HIDDEN) for name in ("gate", "up")}
    weights = {name: nn.Parameter(torch.rand(WIDTH) + 0.5) for name in ("weight", "bias")}
    return module_of(forward, **layers, **weights, down=nn.Linear(HIDDEN, WIDTH), **more)


def around(activation):
    return block(lambda self, x: self.down(activation(self.up(x))))


def after(norm):
    return block(lambda self, x: self.down(F.gelu(self.up(norm(self, x)))))


def by_hand(self, x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / torch.sqrt(centred.square().mean(-1, keepdim=True) + 1e-5) * self.weight


class SameName(nn.Module):
    def gelu(self, x):
        return F.gelu(x)

    def forward(self, x):
        return self.gelu(x)


def nested():
    first = nn.Sequential(nn.Sequential(nn.Linear(WIDTH, HIDDEN)), nn.Sequential(SameName()))
    return nn.Sequential(first, nn.Sequential(nn.Sequential(nn.Linear(HIDDEN, WIDTH))))


def swapped(forward, **more):
    nonlin.swap(model := block(forward, **more), "silu", "mish")
    return model


def with_locals(self, x):
    gate = F.silu(self.gate(x))
    hidden = gate * self.up(x)
    return self.down(hidden).view(x.shape)


# Each with the hidden tensors that it may hold.
MODELS = {
    "relu squared": (lambda: around(lambda x: F.relu(x).square()), 1),
    "swish": (lambda: around(lambda x: x * torch.sigmoid(1.5 * x)), 1),
    "F.rms_norm": (lambda: after(lambda s, x: F.rms_norm(x, (WIDTH,), s.weight)), 1),
    "weight's shape": (lambda: after(lambda s, x: F.layer_norm(x, s.weight.shape, s.weight)), 1),
    "F.normalize": (lambda: after(lambda s, x: F.normalize(x, dim=-1) * WIDTH**0.5 * s.weight), 1),
    "norm by hand": (lambda: after(by_hand), 1),
    "nested": (nested, 1),
    "live variables": (lambda: block(with_locals), 2),
    "swapped module": (
        lambda: swapped(lambda s, x: s.down(s.act(s.gate(x)) * s.up(x)), act=nn.SiLU()),
        2,
    ),
    "swapped call": (lambda: swapped(lambda s, x: s.down(F.silu(s.gate(x)) * s.up(x))), 2),
    "FeedForward": (lambda: nonlin.nn.FeedForward(WIDTH, HIDDEN, "silu", gated=True), 2),
}


@pytest.mark.parametrize("name", MODELS)
def test_only_the_pre_activations_are_held(name):
    make, count = MODELS[name]
    twin, x = accelerated(original := make()), torch.randn(TOKENS, WIDTH, requires_grad=True)
    assert_agree(twin, original, x)
    # The runner's copy of the input, and the output.
    assert held(twin, x) <= count * HIDDEN_BYTES + 2.02 * ROW_BYTES


def test_a_users_saved_tensor_hooks_get_only_what_is_still_saved():
    model, x = accelerated(block(with_locals)), torch.randn(TOKENS, WIDTH)
    saved = {}

    def pack(tensor):
        saved[tensor.data_ptr()] = tensor.numel()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        y = model(x)
    assert list(saved.values()).count(TOKENS * HIDDEN) == 2
    found = torch.autograd.grad(y.sum(), model.down.weight)
    nonlin.restore(model)
    torch.testing.assert_close(found, torch.autograd.grad(model(x).sum(), model.down.weight))
