"""What diagnose accepts, what it concludes, and that it leaves everything as it was."""

import gc
import json
import pickle
import random
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import nonlin
from nonlin.ops.guard import has_hooks
from nonlin.ops.observing import OBSERVERS

pytestmark = pytest.mark.cpu_only

TOOL = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "validate_diagnose.py"))
SICK, HEALTHY, mlp = TOOL["SICK"], TOOL["HEALTHY"], TOOL["mlp"]
# These take most of the time. The tool trains them.
SLOW = ("48 BatchNorm", "24 tanh", "16 ", "8 sigmoid conv", "6 ELU conv")


@pytest.mark.parametrize("name", SICK)
def test_a_planted_fault_is_found_and_its_remedy_cures_it(name):
    model, x, findings = TOOL["planted"](name, seed=7)
    assert SICK[name][0] in [finding.kind for finding in findings]
    model, x = TOOL["remedied"](model, x, findings)
    assert not TOOL["alarms"](model, x[:256])
    if not name.startswith(SLOW):
        assert TOOL["accuracy"](model, x, steps=120) > TOOL["LEARNED"]


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_network_raises_no_alarm(name):
    assert not TOOL["alarms"](HEALTHY[name](), TOOL["digits"]()[0][:256])


def found(model, x, **options):
    report = nonlin.diagnose(model, [x], **options)
    return [(each.kind, each.layer, each.severity) for each in report.findings]


class Logarithm(nn.Module):
    def forward(self, x):
        return x.roll(1).log()


def test_non_finite_names_the_first_layer():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), Logarithm(), nn.Linear(4, 4), nn.ReLU())
    assert found(model, torch.randn(2, 4)) == [("non_finite", "2", "error")]
    model[0].weight.data[0, 0] = torch.inf
    report = nonlin.diagnose(model, [torch.ones(64, 4)])
    assert (report.findings[0].layer, json.loads(report.to_json())["verdict"]) == ("0", "error")


def test_a_non_finite_loss_or_gradient():
    model, x = mlp(nn.ReLU, 2), torch.randn(64, 64)
    assert found(model, x, loss=lambda y: y.log()) == [("non_finite", "(the loss)", "error")]
    assert found(model, x, loss=lambda y: (0 * y).sqrt()) == [("non_finite", "3", "error")]


def test_too_few_samples_are_not_judged():
    report = nonlin.diagnose(mlp(nn.ReLU, 2, bias=-5), [torch.randn(4, 64)])
    assert (report.findings, report.verdict) == ([], "not enough data")
    assert "not enough data" in str(report)
    assert nonlin.diagnose(mlp(nn.ReLU, 2), []).verdict == "not enough data"


def test_rare_units_are_silent_but_not_dead():
    report = nonlin.diagnose(nn.ReLU(), (torch.randn(64, 2000) - 3.1 for _ in range(8)))
    (layer,) = report.layers
    assert layer.silent_earlier > layer.silent > 0.5 > layer.dead
    assert not report.findings and "still falling" in str(report)


def test_silence_that_has_levelled_off_is_death():
    x = torch.rand(512, 100)
    x[:, :70] -= 1.01
    assert found(nn.ReLU(), x) == [("dead_units", "relu", "warning")]


def test_a_saturated_gate_or_output_is_only_noted():
    gated = nn.Sequential(nn.Linear(8, 64), nn.GLU(), nn.Linear(32, 1))
    confident = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 8), nn.Sigmoid())
    nn.init.normal_(gated[0].weight, std=6)
    nn.init.normal_(confident[2].weight, std=10)
    assert found(gated, torch.randn(64, 8)) == [("saturation", "1", "info")]
    assert found(confident, torch.randn(64, 8)) == [("saturation", "3", "info")]


def test_a_remedy_spares_the_output_sigmoid():
    model = mlp(nn.Sigmoid, 10, last=nn.Sigmoid())
    x = torch.randn(64, 64)
    TOOL["remedied"](model, x, TOOL["alarms"](model, x))
    assert isinstance(model[-1], nn.Sigmoid)
    assert [each.activation for each in nonlin.diagnose(model, x).layers[:-1]] == ["relu"] * 10


@pytest.mark.parametrize("name", ["resnet18", "mobilenetv3_small_050", "convnext_atto"])
def test_a_new_vision_model_raises_no_alarm(name, timm):
    images = F.interpolate(TOOL["photographs"](8), 64)
    assert not TOOL["alarms"](timm.create_model(name, num_classes=10), images)


def test_thresholds_can_be_set():
    model, x = mlp(nn.Tanh, 1, 2), torch.randn(64, 64)
    assert not found(model, x)
    assert found(model, x, thresholds={"saturation": 0.1}) == [("saturation", "1", "warning")]


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def forward(self, a, b, scale=1.0):
        return F.gelu(self.layer(a + b) * scale)


def test_batches_of_every_kind():
    model, (a, b), y = Two(), torch.randn(2, 40, 4), torch.randint(3, (40,))
    output = model(a, b)
    expected = torch.autograd.grad(F.cross_entropy(output, y), output)[0].norm().item()
    for batches, loss in [
        (DataLoader(TensorDataset(a, b, y), 40, shuffle=True), nn.CrossEntropyLoss()),
        ((a, b, y), F.cross_entropy),
        ([(a.double().numpy(), b.numpy(), y.numpy())], F.cross_entropy),
        ([{"a": a, "b": b, "y": y}], lambda out, batch: F.cross_entropy(out, batch["y"])),
        ([({"a": a, "b": b}, y)], F.cross_entropy),
        (iter(lambda: (a, b), None), lambda out: F.cross_entropy(out, y)),
    ]:
        (layer,) = nonlin.diagnose(model, batches, loss, max_batches=1).layers
        assert (layer.samples, layer.gradient_norm) == (40, pytest.approx(expected, 1e-5))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_dtypes_and_a_frozen_model_in_inference_mode(dtype):
    model = mlp(nn.GELU, 2).to(dtype).requires_grad_(False)
    with torch.inference_mode():
        report = nonlin.diagnose(model, [torch.randn(64, 64, dtype=dtype)])
    assert report.verdict == "healthy" and all(each.gradient_norm for each in report.layers)
    assert not any(each.requires_grad for each in model.parameters())


def test_a_reentrant_checkpoint_is_named():
    class Checkpointed(Two):
        def forward(self, x):
            return checkpoint(torch.tanh, self.layer(x).relu(), use_reentrant=True)

    report = nonlin.diagnose(Checkpointed(), [torch.randn(64, 4)])
    assert len(report.layers) == 2 and "use_reentrant=False" in str(report)


class Restless(nn.Module):
    """It changes all that it can."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(9, 4, max_norm=0.1)
        self.layers = nn.Sequential(nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout().eval(), nn.Dropout())
        self.register_buffer("total", torch.zeros(()))
        self.calls = 0

    def forward(self, tokens, error):
        self.calls += 1
        self.total = self.total + random.random() + np.random.rand()
        output = self.layers(self.embedding(tokens.add_(1)))
        if error:
            raise error
        return output


def state(model):
    generators = (torch.get_rng_state().tolist(), random.getstate(), str(np.random.get_state()))
    tensors = [(id(t), t._version, t.tolist()) for t in (*model.parameters(), *model.buffers())]
    gradients = [None if p.grad is None else p.grad.tolist() for p in model.parameters()]
    modules = [(each.training, has_hooks(each)) for each in model.modules()]
    modes = (torch._C._len_torch_function_stack(), len(OBSERVERS), torch.is_grad_enabled())
    return generators, tensors, gradients, modules, modes, model.calls


@pytest.mark.parametrize("error", [None, ZeroDivisionError, KeyboardInterrupt])
def test_nothing_is_left_changed(error):
    model, tokens = Restless(), torch.randint(8, (40,))
    model.layers[0].bias.grad = torch.ones(4)
    before = state(model), tokens.tolist()
    if error is None:
        assert nonlin.diagnose(model, [(tokens, None)] * 2).layers[0].samples == 80
    else:
        with pytest.raises(error):
            nonlin.diagnose(model, [(tokens, None), (tokens, error)])
    assert (state(model), tokens.tolist()) == before


def test_memory_does_not_grow_with_the_batches():
    model, alive = mlp(nn.ReLU, 2), []

    def batches(count):
        yield from (torch.randn(700, 64) for _ in range(count))
        alive.append(sum(type(each) is torch.Tensor for each in gc.get_objects()))

    few, many = (len(pickle.dumps(nonlin.diagnose(model, batches(n)))) for n in (3, 40))
    assert many < few + 200 and alive[1] <= alive[0] + 2


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"model": len}, TypeError, "needs a torch.nn.Module"),
        ({"model": nn.LazyLinear(3)}, ValueError, "lazy"),
        ({"batches": 3}, TypeError, "iterable of tensors"),
        ({"batches": ["some text"]}, TypeError, "tokenizer"),
        ({"batches": TensorDataset(torch.ones(3))}, TypeError, "DataLoader"),
        ({"loss": lambda output: 1.0}, TypeError, "must return a tensor"),
        ({"thresholds": {"dead": 0.1}}, ValueError, "dead_units"),
        ({"thresholds": {"saturation": 70}}, ValueError, "from 0 to 1"),
        ({"max_batches": 0}, ValueError, "at least 1"),
    ],
)
def test_bad_input_is_named(change, error, message):
    with pytest.raises(error, match=message):
        nonlin.diagnose(**{"model": nn.ReLU(), "batches": [torch.ones(2, 2)]} | change)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="It evaluates annotations at once.")
def test_annotations_may_name_what_only_a_type_checker_imports():
    class Swish(nn.Module):
        def forward(self, x: Tensor) -> Tensor:  # noqa: F821
            return x * torch.sigmoid(x)

    class Net(nn.Sequential):
        def forward(self, x: Tensor) -> Tensor:  # noqa: F821
            return super().forward(x)

    def loss(output: Tensor) -> Tensor:  # noqa: F821
        return output.square()

    model = Net(nn.Linear(8, 8), Swish(), nn.Linear(8, 2))
    assert len(nonlin.diagnose(model, torch.randn(64, 8), loss=loss).layers) == 1
