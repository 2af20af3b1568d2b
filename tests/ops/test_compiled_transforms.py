"""torch.func inside torch.compile gives what it gives without."""

import pytest
import torch
from torch.func import grad, jvp, vmap

import nonlin

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore::FutureWarning")]

BINARY = nonlin.activation(lambda x: (x > 0) * 1.0, derivative=lambda x: torch.sigmoid(x))
TRANSFORMS = {
    "vmap": vmap,
    "grad": lambda f: grad(lambda x: f(x).sum()),
    "per sample": lambda f: vmap(grad(lambda x: f(x).sum())),
    "jvp": lambda f: lambda x: jvp(f, (x,), (torch.ones_like(x),))[1],
}


@pytest.mark.parametrize("activation", [nonlin.gelu, BINARY])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_values_and_their_gradients(name, activation):
    torch.compiler.reset()
    function, x = TRANSFORMS[name](activation), torch.randn(3, 5, requires_grad=True)
    compiled = torch.compile(lambda x: function(x), backend="aot_eager", fullgraph=True)
    found = [(y := each(x), *torch.autograd.grad(y.sum(), x)) for each in (compiled, function)]
    torch.testing.assert_close(*found)
    assert found[0][1].any()


def test_formulas_that_are_given_as_text():
    def both(x, weight):
        hidden = nonlin.linear(x, weight, activation="x * sigmoid(2.5 * x)")
        return nonlin.linear(hidden, weight, activation="sin(x)")

    x, weight = torch.randn(3, 4), torch.randn(4, 4)
    compiled = torch.compile(both, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x, weight), both(x, weight))
