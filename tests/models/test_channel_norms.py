"""BatchNorm and GroupNorm share a kernel with their activation, which the next layer recomputes."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import nonlin
from support.models import accelerated, assert_agree, changed, held, module_of

pytestmark = [pytest.mark.usefixtures("any_size"), pytest.mark.cpu_only]

NORMS = {
    "batch": lambda: nn.BatchNorm2d(8),
    "cumulative": lambda: nn.BatchNorm2d(8, momentum=None),
    "bare": lambda: nn.BatchNorm2d(8, affine=False, track_running_stats=False),
    "group": lambda: nn.GroupNorm(2, 8),
}
FORMATS = [torch.contiguous_format, torch.channels_last]


def network(norm, activation=nn.SiLU):
    blocks = [(nn.Conv2d(8, 8, 3, padding=1), NORMS[norm](), activation()) for _ in range(3)]
    model = nn.Sequential(*[part for block in blocks for part in block], nn.Conv2d(8, 8, 1))
    for vector in (each for each in model.parameters() if each.ndim == 1):
        nn.init.uniform_(vector, 0.5, 1.5)
    return model


def images(memory_format=torch.contiguous_format):
    return torch.randn(3, 8, 20, 21).contiguous(memory_format=memory_format)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("memory_format", FORMATS)
@pytest.mark.parametrize("activation", [nn.SiLU, lambda: nn.ReLU(True), lambda: nn.Hardswish(True)])
def test_it_agrees_and_holds_one_tensor_for_each_convolution(norm, memory_format, activation):
    original, x = network(norm, activation), images(memory_format)
    model = accelerated(original)
    for training in (True, True, False):
        assert_agree(model, original, x, training)
    torch.testing.assert_close(model.state_dict(), original.state_dict())
    assert model(x).stride() == original(x).stride()
    # The input, three pre-activations, the output, and a few vectors.
    assert held(model.train(), x) < 5.3 * x.nbytes


def test_a_transposed_sequence_gets_torchs_strides():
    original, x = (
        nn.Sequential(nn.BatchNorm1d(8), nn.SiLU()),
        torch.randn(4, 50, 8).requires_grad_(),
    )
    assert accelerated(original)(x.mT).stride() == original(x.mT).stride()


def test_a_large_mean_costs_no_precision():
    original = nn.Sequential(nn.Identity(), nn.BatchNorm1d(4), nn.Tanh())
    x = (torch.randn(16, 4, 50) + 3000).requires_grad_()
    exact = copy.deepcopy(original).double()(x.double())
    assert (accelerated(original)(x) - exact).abs().max() < 1e-3


@pytest.mark.parametrize("norm", ["batch", "group"])
def test_second_derivatives(norm):
    original, x = network(norm), images().requires_grad_()

    def penalty(model):
        (gradient,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), model[0].weight)[0]

    found, expected = penalty(accelerated(original)), penalty(original)
    assert (found - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints(reentrant):
    forward = lambda m, x: checkpoint(m.net, x, use_reentrant=reentrant)  # noqa: E731
    original, x = module_of(forward, net=network("batch")), images().requires_grad_()
    model = accelerated(original)
    for each in (model, original):
        each(x).square().sum().backward()
    torch.testing.assert_close(
        model.net[0].weight.grad, original.net[0].weight.grad, rtol=1e-3, atol=1e-2
    )
    torch.testing.assert_close(model.state_dict(), original.state_dict())


def test_the_report_names_it():
    report = nonlin.accelerate(network("batch"), inputs=images())
    assert "norm and silu" in changed(report).values()
