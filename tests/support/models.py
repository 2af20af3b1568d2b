"""Small models, and ways to compare one with its accelerated twin."""

import copy

import torch
from torch import nn
from torch.nn import functional

import nonlin
from nonlin.measure.memory import allocated
from nonlin.workloads.inputs import Inputs
from nonlin.workloads.runner import Runner

WIDTH = 32


class RMSNorm(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(width) + 0.5)
        self.eps = 1e-6

    def forward(self, x):
        wide = x.float()
        wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)
        return self.weight * wide.to(x.dtype)


class Gated(nn.Module):
    def __init__(self, activation=None, rate=0.0):
        super().__init__()
        self.gate, self.up = nn.Linear(WIDTH, 96), nn.Linear(WIDTH, 96)
        self.act = activation or nn.SiLU()
        self.drop = nn.Dropout(rate)
        self.down = nn.Linear(96, WIDTH)

    def forward(self, x):
        return self.down(self.drop(self.act(self.gate(x)) * self.up(x)))


class Functional(Gated):
    """The same block, written with function calls."""

    def __init__(self, rate=0.0):
        super().__init__()
        del self.act, self.drop
        self.drop_rate = rate

    def forward(self, x):
        hidden = functional.silu(self.gate(x)) * self.up(x)
        return self.down(functional.dropout(hidden, self.drop_rate, self.training))


class Layer(nn.Module):
    """Its norm comes last, so the next layer saves a result of this one."""

    def __init__(self, block):
        super().__init__()
        self.block, self.norm = block, RMSNorm()

    def forward(self, x):
        return self.norm(x + self.block(x))


def module_of(function, **attributes):
    """A module whose forward is this function."""
    module = type("Custom", (nn.Module,), {"forward": function})()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def stack(rate=0.0):
    plain = nn.Sequential(nn.Linear(WIDTH, 96), nn.GELU(), nn.Dropout(rate), nn.Linear(96, WIDTH))
    return nn.Sequential(Layer(Gated(rate=rate)), Layer(Functional(rate)), Layer(plain))


def rows():
    return torch.randn(4, 16, WIDTH, requires_grad=True)


def accelerated(model, **options):
    twin = copy.deepcopy(model)
    nonlin.accelerate(twin, **options)
    return twin


def results(model, inputs, training=True):
    """Outputs and gradients, from a fixed seed."""
    runner = Runner(model, Inputs.of(inputs))
    torch.manual_seed(1)
    outputs = runner.forward(training)
    return [output.detach() for output in outputs], runner.backward(outputs)


def assert_same(found, expected, tolerance=2e-5):
    for ours, theirs, allowed in zip(found, expected, (tolerance, 10 * tolerance), strict=True):
        assert [each.shape for each in ours] == [each.shape for each in theirs]
        # Some gradients are zero but for rounding, such as that of attention's key bias.
        floor = 1e-3 * max([each.double().norm() for each in theirs], default=0)
        for a, b in zip(ours, theirs, strict=True):
            assert (a.double() - b.double()).norm() <= allowed * max(b.double().norm(), floor)


def assert_agree(model, original, inputs, training=True, tolerance=2e-5):
    assert_same(results(model, inputs, training), results(original, inputs, training), tolerance)


def held(model, inputs):
    """The bytes held for backward in training."""
    runner = Runner(model, Inputs.of(inputs))
    runner.forward()
    return allocated(runner.forward, device=torch.get_default_device().type).held


def kernel_nodes(*outputs):
    """The autograd nodes of nonlin's beneath these tensors."""
    pending, seen = [output.grad_fn for output in outputs], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    custom = [node for node in seen if hasattr(node, "_forward_cls")]
    return [node for node in custom if node._forward_cls.__module__.startswith("nonlin")]


def kernel_names(*outputs):
    """In torch 2.11 a node has no name once its graph has been freed."""
    return [node.name() for node in kernel_nodes(*outputs)]


def why(report):
    return {entry.path: entry.reason for entry in report.left}


def changed(report):
    return {entry.path: entry.formula for entry in report.changed}
