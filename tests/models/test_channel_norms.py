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


def block_end(m, x):
    out = m.norm(m.conv(x))
    out += x
    return out.relu_()


def residual_network(forward=block_end, depth=8):
    blocks = [
        module_of(forward, conv=nn.Conv2d(8, 8, 3, 1, 1, bias=False), norm=nn.BatchNorm2d(8))
        for _ in range(depth)
    ]
    return nn.Sequential(nn.Conv2d(8, 8, 1), nn.ReLU(), *blocks, nn.Conv2d(8, 8, 1))


@pytest.mark.parametrize("memory_format", FORMATS)
def test_most_results_of_residual_blocks_are_recomputed(memory_format):
    original, x = residual_network(), images(memory_format)
    model = accelerated(original)
    assert_agree(model, original, x)
    assert held(model, x) < 0.75 * held(original, x)


def edits_its_shortcut(m, x):
    shortcut = x * 2
    out = m.norm(m.conv(x)) + shortcut
    result = out.relu()
    del out
    kept = m.conv(result)
    shortcut.zero_()
    return kept


@pytest.mark.parametrize(
    "forward",
    [
        edits_its_shortcut,
        lambda m, x: m.norm(m.conv(x)) + x,
        lambda m, x: nn.functional.leaky_relu(x + m.norm(m.conv(x)), 0.3),
        lambda m, x: (m.norm(m.conv(x)) + m.norm(x)).relu(),
        lambda m, x: (m.norm(x) + x).tanh(),
        lambda m, x: (m.norm(m.conv(x)) + x.detach()).relu(),
        lambda m, x: checkpoint(m.conv, block_end(m, x), use_reentrant=False),
    ],
)
def test_other_endings_of_a_block(forward):
    original, x = residual_network(forward, depth=3), images()
    assert_agree(accelerated(original), original, x)


def by_hand(m, x):
    mean = x.mean(1, keepdim=True)
    variance = (x - mean).pow(2).mean(1, keepdim=True)
    x = (x - mean) / torch.sqrt(variance + 1e-6)
    return m.norm.weight[:, None, None] * x + m.norm.bias[:, None, None]


def permuted(m, x):
    return m.norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def squeezed_and_excited(m, x):
    x = nn.functional.silu(x)
    return x * m.norm(x.mean((2, 3))).sigmoid()[:, :, None, None]


@pytest.mark.parametrize("forward", [by_hand, permuted, squeezed_and_excited])
@pytest.mark.parametrize("memory_format", FORMATS)
def test_channels_first_layer_norm_and_channel_gates(forward, memory_format):
    parts = [
        (nn.Conv2d(8, 8, 3, padding=1), module_of(forward, norm=nn.LayerNorm(8)), nn.GELU())
        for _ in range(3)
    ]
    original = nn.Sequential(*[each for part in parts for each in part], nn.Conv2d(8, 8, 1))
    model, x = accelerated(original), images(memory_format)
    assert_agree(model, original, x)
    assert model(x).stride() == original(x).stride()
    # The input, three convolutions' results, the output, and each pixel's statistics.
    # By hand, two kernels each copy an input that torch would not have saved.
    assert held(model, x) < (6.3 + 3 * (forward is by_hand)) * x.nbytes
    assert held(model, x) < 0.6 * held(original, x)
