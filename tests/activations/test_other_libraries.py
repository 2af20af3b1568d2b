"""The names of transformers and timm resolve to the functions that those libraries mean."""

import pytest
import torch

import nonlin
from support.catalogue import gradient

# Wide enough to tell relu6 from relu and gelu_10 from gelu, with the kinks on the grid.
X = torch.arange(-30, 30, 1 / 16, dtype=torch.float64)


def assert_same_function(ours, theirs, name):
    # The two forms of GELU differ by 5e-4. The libraries' rounded constants account for 1e-8.
    close = {"atol": 1e-8, "rtol": 1e-7, "msg": lambda text: f"{name}: {text}"}
    torch.testing.assert_close(ours(X), theirs(X), **close)
    torch.testing.assert_close(gradient(ours, X), gradient(theirs, X), **close)


def test_every_name_in_transformers():
    from transformers.activations import ACT2FN, XIELUActivation

    for name in ACT2FN:
        theirs = XIELUActivation(dtype=torch.float64) if name == "xielu" else ACT2FN[name].double()
        values = {"weight": theirs.weight} if name == "prelu" else {}
        assert_same_function(nonlin.get(name).module(**values), theirs, name)


def test_every_name_in_timm(timm):
    with timm.layers.set_exportable(True):  # Plain formulas, not hand-written backward passes.
        for name in timm.layers.create_act._ACT_FN_DEFAULT:
            assert_same_function(nonlin.get(name), timm.layers.get_act_fn(name), name)


@pytest.mark.parametrize("name", ["GELU", "Gelu_New", "SiLU", "HARD_SWISH"])
def test_letter_case_does_not_matter(name):
    assert nonlin.get(name) is nonlin.get(name.lower())


def test_the_two_gelus_are_not_mixed_up():
    x = torch.tensor(2.7)
    assert nonlin.gelu(x).item() == pytest.approx(2.690639, abs=1e-6)
    assert nonlin.get("gelu_new")(x).item() == pytest.approx(2.691112, abs=1e-6)
