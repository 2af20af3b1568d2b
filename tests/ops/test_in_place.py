"""`inplace=True` allows and refuses what torch does."""

import pytest
import torch
import torch.nn.functional as F

import nonlin
from support.catalogue import DEFAULT_CASES, gradient


@pytest.fixture(params=[torch.float32, torch.float64], ids=["kernel", "torch route"])
def x(request):
    return torch.linspace(-7, 7, 96, dtype=request.param)


@pytest.mark.parametrize("case", DEFAULT_CASES, ids=str)
def test_value_and_gradient_are_those_out_of_place(case, x):
    target = x.clone()
    assert case(target, inplace=True) is target
    assert torch.equal(target, case(x))
    found = gradient(lambda x: case(x.clone(), inplace=True), x)
    torch.testing.assert_close(found, case.exact(x)[1].to(x.dtype))


@pytest.mark.parametrize("name", ["silu", "relu"])
def test_a_view_changes_only_its_part_of_the_base(name, x):
    def half_activated(function):
        def run(x):
            base = x.view(8, 12).clone()
            function(base[:, 1::2], inplace=True)
            return base

        return run(x), gradient(run, x)

    torch.testing.assert_close(half_activated(nonlin.get(name)), half_activated(getattr(F, name)))


@pytest.mark.parametrize("name", ["silu", "relu"])
def test_double_backward(name, x):
    def curvature(function):
        y = function(x.requires_grad_().clone(), inplace=True)
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x)

    plain = {"silu": lambda x, inplace: F.silu(x), "relu": F.relu}[name]
    torch.testing.assert_close(curvature(nonlin.get(name)), curvature(plain))


def test_the_version_counter_is_bumped(x):
    y = torch.ones_like(x, requires_grad=True) * x
    nonlin.silu(x, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def inference_copy(x):
    with torch.inference_mode():
        return x.clone()


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.requires_grad_(),
        lambda x: x.requires_grad_()[:8],
        lambda x: x.requires_grad_().clone().chunk(2)[0],
        lambda x: x[:1].expand(8),
        inference_copy,
    ],
    ids=["leaf", "view of a leaf", "one of several views", "overlapping", "inference"],
)
@pytest.mark.parametrize("name", ["silu", "relu"])
def test_refuses_what_torch_refuses(name, make, x):
    with pytest.raises(RuntimeError):
        getattr(F, name)(make(x.clone()), inplace=True)
    with pytest.raises(RuntimeError):
        nonlin.get(name)(make(x.clone()), inplace=True)


def test_a_refused_leaf_is_left_as_it_was(x):
    leaf = x.clone().requires_grad_()
    with pytest.raises(RuntimeError, match="leaf"):
        nonlin.relu(leaf, inplace=True)
    assert torch.equal(leaf, x)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_leaf_may_change_without_gradients(mode, x):
    expected = F.silu(x)
    with mode():
        leaf = x.clone().requires_grad_()
        nonlin.silu(leaf, inplace=True)
    torch.testing.assert_close(leaf.detach(), expected)


def test_a_parameter_cannot_grow_the_input(x):
    with pytest.raises((RuntimeError, ValueError), match="shape"):
        nonlin.swish(x, torch.ones(2, 96), inplace=True)


def test_a_parameter_that_overlaps_the_input_is_read_first_or_refused(x):
    x = x.view(8, 12)
    expected = x * torch.sigmoid(x[0] * x)
    try:
        nonlin.swish(x, x[0], inplace=True)
    except RuntimeError as error:
        assert "memory" in str(error)
    else:
        torch.testing.assert_close(x, expected)


def test_a_parameter_that_is_a_view_of_the_input(x):
    leaf = x.detach().requires_grad_()
    hidden = leaf.flatten() * 1
    expected = hidden * torch.sigmoid(hidden[0] * hidden)
    copy = hidden.clone()
    found = nonlin.swish(copy, copy[0], inplace=True)
    gradients = [torch.autograd.grad(y.sum(), leaf, retain_graph=True) for y in (found, expected)]
    torch.testing.assert_close([found, gradients[0]], [expected, gradients[1]])
