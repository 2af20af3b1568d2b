import pytest
import torch
from torch import nn
from torch.nn import functional as F

import nonlin

pytestmark = pytest.mark.cpu_only


def gain_of(layer):
    return (layer.weight.std() * layer.weight[0].numel() ** 0.5).item()


class Mixed(nn.Module):
    """Its layers are made in another order than they run in."""

    def __init__(self):
        super().__init__()
        self.head, self.second = nn.Linear(200, 100), nn.Linear(16 * 7 * 7, 200)
        self.first, self.norm = nn.Conv2d(50, 16, 5), nn.BatchNorm2d(16)

    def forward(self, x):
        x = F.leaky_relu(F.max_pool2d(self.norm(self.first(x)), 2), 0.5)
        return self.head(self.second(x.flatten(1)).sigmoid())


def test_each_layer_gets_the_gain_of_what_follows_it():
    model = Mixed()
    assert nonlin.init_(model, torch.ones(1, 50, 18, 18)) is model
    gains = [gain_of(each) for each in (model.first, model.second, model.head)]
    assert gains == pytest.approx([nn.init.calculate_gain("leaky_relu", 0.5), 1.84623, 1], rel=0.02)
    assert not model.second.bias.any()
    assert model.training and model.norm.num_batches_tracked == 0


@pytest.mark.parametrize("activation", ["relu", "gelu", "tanh", "sigmoid", "x + sin(x)**2"])
def test_the_variance_stays_near_one(activation):
    pairs = [(nn.Linear(400, 400), nonlin.get(activation).module()) for _ in range(5)]
    model = nonlin.init_(nn.Sequential(*[part for pair in pairs for part in pair]))
    x = nonlin.get(activation)(torch.randn(100, 400))
    assert model[:-1](x).square().mean().item() == pytest.approx(1, rel=0.4)


def test_the_size_of_an_image_is_guessed_and_upsampling_is_allowed_for():
    up = nn.ConvTranspose2d(32, 32, 4, stride=2, padding=1)
    model = nonlin.init_(nn.Sequential(up, nn.ReLU(), nn.Flatten(), nn.Linear(32 * 40 * 40, 2)))
    assert model[0](torch.randn(2, 32, 20, 20)).var().item() == pytest.approx(2, rel=0.15)


def test_residual_branches_are_damped_and_tied_or_frozen_weights_kept():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=64, n_layer=2, n_head=2))
    first, second = (block.mlp for block in model.transformer.h)
    kept = [model.lm_head.weight, second.c_fc.requires_grad_(False).weight]
    before = [each.clone() for each in kept]
    nonlin.init_(model)
    assert all(map(torch.equal, kept, before))
    assert first.c_fc.weight.std().item() == pytest.approx(1.5336 / 64**0.5, rel=0.03)
    assert first.c_proj.weight.std().item() == pytest.approx(1 / (4 * 256) ** 0.5, rel=0.03)


def test_a_refusal_changes_nothing():
    model = nn.Sequential(
        nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2), nonlin.get("log(x)").module()
    )
    before = model[0].weight.clone()
    with pytest.raises(ValueError, match="no gain"):
        nonlin.init_(model)
    assert torch.equal(model[0].weight, before)
    with pytest.raises(ValueError, match="Give it a batch"):
        nonlin.init_(Mixed())


class Sine(nn.Module):
    def forward(self, x):
        return torch.sin(30 * x)


class InlineSines(nn.Sequential):
    def forward(self, x):
        return self[4](torch.sin(30 * self[2](torch.sin(30 * self[0](x)))))


@pytest.mark.parametrize("kind", [nn.Sequential, InlineSines])
def test_a_sine_network_gets_sirens_weights(kind):
    model = nonlin.init_(
        kind(nn.Linear(2, 500), Sine(), nn.Linear(500, 200), Sine(), nn.Linear(200, 1))
    )
    bounds = [1 / 2, (6 / 500) ** 0.5 / 30]
    found = [model[index].weight.std().item() * 3**0.5 for index in (0, 2)]
    assert found == pytest.approx(bounds, rel=0.06)


def test_a_forward_that_takes_a_derivative():
    class Forces(nn.Sequential):
        def forward(self, x):
            return torch.autograd.grad(super().forward(x).sum(), x, create_graph=True)[0]

    model = nonlin.init_(Forces(nn.Linear(50, 200), nn.Tanh(), nn.Linear(200, 1)))
    assert gain_of(model[0]) == pytest.approx(1.5925, rel=0.03)
    assert nonlin.diagnose(model, torch.randn(64, 50, requires_grad=True)).verdict == "healthy"
