"""The modules that torch.nn lacks."""

import pytest
import torch

import nonlin
from support.catalogue import PLAIN_FORMULAS, gradient

MODULES = {name.lower(): getattr(nonlin.nn, name) for name in nonlin.nn.__all__}
X = torch.linspace(-12, 12, 120).reshape(4, 3, 10)


@pytest.mark.parametrize("name", PLAIN_FORMULAS)
def test_each_function_has_its_module(name):
    module = MODULES[name.replace("_", "")]()
    torch.testing.assert_close(module(X), PLAIN_FORMULAS[name](X))


@pytest.mark.parametrize("name", ["step", "squareplus", "swish", "snake"])
def test_the_first_argument_is_the_parameter(name):
    torch.testing.assert_close(MODULES[name](0.5)(X), PLAIN_FORMULAS[name](X, 0.5))


def test_swish_learns_its_beta():
    module = nonlin.nn.Swish(learn="beta", channels=3)
    assert repr(module) == "Swish(beta=learned[3], dim=1)"
    beta = torch.tensor([0.5, 1.5, 2.0])
    x = X / 4
    target = x * torch.sigmoid(beta.view(3, 1) * x)
    optimiser = torch.optim.Rprop(module.parameters())
    for _ in range(80):
        optimiser.zero_grad()
        (module(x) - target).square().mean().backward()
        optimiser.step()
    torch.testing.assert_close(module.beta.detach(), beta, atol=1e-3, rtol=0)


def test_xielu_starts_loads_and_learns_as_in_transformers():
    from transformers.activations import XIELUActivation

    ours = nonlin.nn.XIELU()
    torch.testing.assert_close(ours.state_dict(), XIELUActivation(dtype=torch.float32).state_dict())

    theirs = XIELUActivation(0.3, 1.5, beta=0.25, eps=-0.5, dtype=torch.float32)
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours(X), theirs(X))
    torch.testing.assert_close(gradient(ours, X), gradient(theirs, X))
    found, expected = (
        torch.autograd.grad(module(X).mean(), list(module.parameters()))
        for module in (ours, theirs)
    )
    torch.testing.assert_close(found, expected)


def test_xielu_refuses_slopes_that_it_cannot_store():
    with pytest.raises(ValueError, match="alpha_n_init > beta"):
        nonlin.nn.XIELU(alpha_n_init=0.5)
