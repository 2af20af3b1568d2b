"""The stand-ins for torch.nn's modules."""

import copy
import io

import pytest
import torch

import nonlin
from support.catalogue import TORCH_CASES, gradient

ARGUMENTS = {
    "CELU": (0.3,),
    "ELU": (0.3,),
    "GELU": ("tanh",),
    "Hardshrink": (0.3,),
    "Hardsigmoid": (),
    "Hardswish": (),
    "Hardtanh": (-0.3, 2.0),
    "LeakyReLU": (0.3,),
    "LogSigmoid": (),
    "Mish": (),
    "PReLU": (3, 0.1),
    "RReLU": (0.1, 0.2),
    "ReLU": (),
    "ReLU6": (),
    "SELU": (),
    "SiLU": (),
    "Sigmoid": (),
    "Softplus": (2.0, 3.0),
    "Softshrink": (0.3,),
    "Softsign": (),
    "Tanh": (),
    "Tanhshrink": (),
    "Threshold": (0.3, -2.0),
}
IN_PLACE = [
    name
    for name, arguments in ARGUMENTS.items()
    if hasattr(getattr(torch.nn, name)(*arguments), "inplace")
]


def pair(name, **keywords):
    spaces = (nonlin.nn, torch.nn)
    return [getattr(space, name)(*ARGUMENTS[name], **keywords).eval() for space in spaces]


@pytest.fixture
def x():
    return torch.linspace(-8, 8, 120).reshape(4, 3, 10)


def test_every_function_of_torchs_has_its_module():
    expected = {case.name.replace("_", "") for case in TORCH_CASES}
    assert {name.lower() for name in ARGUMENTS} == expected


@pytest.mark.parametrize("name", ARGUMENTS)
def test_stands_in_for_torchs(name, x):
    ours, theirs = pair(name)
    assert isinstance(ours, type(theirs))
    assert repr(ours) == repr(theirs)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    torch.testing.assert_close(ours(x), theirs(x))
    torch.testing.assert_close(gradient(ours, x), gradient(theirs, x))


@pytest.mark.parametrize("name", IN_PLACE)
def test_in_place(name, x):
    ours, theirs = pair(name, inplace=True)
    expected = theirs(x.clone())
    assert ours(x) is x
    torch.testing.assert_close(x, expected)


def test_it_is_nonlin_that_computes():
    assert nonlin.nn.GELU()(torch.tensor(-6.0)).item() == pytest.approx(-5.9195259e-9, rel=1e-5)


def test_changed_bounds_of_relu6_are_obeyed(x):
    ours, theirs = pair("ReLU6")
    ours.max_val = theirs.max_val = 4.0
    torch.testing.assert_close(ours(x), theirs(x))


def test_prelu_learns_as_torchs(x):
    ours, theirs = pair("PReLU")
    for module in (ours, theirs):
        module(x).square().mean().backward()
    torch.testing.assert_close(ours.weight.grad, theirs.weight.grad)


def test_rrelu_is_random_in_training(x):
    module = nonlin.nn.RReLU()
    assert not torch.equal(module(x), module(x))


def test_identity_returns_its_input(x):
    assert nonlin.nn.Identity(54, unused=True)(x) is x


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, saved_and_loaded])
def test_a_copy_of_a_model_has_its_own_weights(clone, x):
    layers = [nonlin.nn.GELU(), nonlin.nn.PReLU(3), nonlin.nn.XIELU(), nonlin.nn.Snake()]
    model = torch.nn.Sequential(torch.nn.Linear(10, 10), *layers)
    before = model(x)
    twin = clone(model)
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    assert torch.equal(twin(x), before)


@pytest.mark.parametrize("tracer", ["compile", "fx"])
def test_all_trace_in_one_graph(tracer, x):
    class All(torch.nn.ModuleList):
        def forward(self, x):
            return [module(x) for module in self]

    ours, theirs = (All(modules) for modules in zip(*map(pair, ARGUMENTS), strict=True))
    if tracer == "fx":
        traced = torch.fx.symbolic_trace(ours)
    else:
        traced = torch.compile(ours, fullgraph=True, backend="eager")
    torch.testing.assert_close(traced(x), theirs(x))
