"""A kernel that Triton fails to compile or launch gives way to torch's operations."""

import itertools
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import nonlin
from nonlin.kernels.cuda import fallback, jit
from support.comparing import assert_same_function
from support.gpus import forget_plans

pytestmark = pytest.mark.usefixtures("through_triton")


@contextmanager
def failing(after=0):
    """Every launch fails but the first few, and there has to be one warning."""
    launcher, count = jit.launcher, itertools.count()

    def failing_launcher(*arguments):
        def launch(operands):
            if next(count) >= after:
                raise OSError("No space left on device")
            launcher(*arguments)(operands)

        return launch

    forget_plans()
    with (
        mock.patch.object(jit, "launcher", failing_launcher),
        mock.patch.object(fallback, "_warned", set()),
        pytest.warns(RuntimeWarning, match="No space left") as caught,
    ):
        yield
    forget_plans()
    assert len(caught) == 1


def swish(x, beta):
    return x * torch.sigmoid(beta * x)


def normalised(name):
    return [
        lambda x, *weights, space=space: getattr(space, name)(x, (40,), *weights, eps=1e-3)
        for space in (nonlin, F)
    ]


CASES = {
    "pointwise": (nonlin.gelu, F.gelu, (5, 40)),
    "in place": (lambda x: nonlin.elu(x * 1, 0.5, True), lambda x: F.elu(x, 0.5), (5, 40)),
    "transposed": (lambda x: nonlin.silu(x.T[1:]), lambda x: F.silu(x.T[1:]), (5, 40)),
    "packed": (
        lambda x: nonlin.swiglu(x, layout="first"),
        lambda x: F.silu(x[:, :20]) * x[:, 20:],
        (5, 40),
    ),
    "one parameter": (nonlin.swish, swish, (4099,), ()),
    "by column": (nonlin.swish, swish, (600, 33), (33,)),
    "by channel": (nonlin.swish, swish, (2, 3, 4000), (3, 1)),
    "rms_norm": (*normalised("rms_norm"), (5, 40), (40,)),
    "layer_norm": (*normalised("layer_norm"), (5, 40), (40,), (40,)),
    "softmax": (nonlin.softmax, lambda x: x.softmax(-1), (5, 40)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("after", [0, 1], ids=["both passes", "backward"])
@pytest.mark.parametrize("case", CASES)
def test_value_and_gradients(case, after, dtype):
    ours, peer, *shapes = CASES[case]
    with failing(after):
        inputs = [torch.randn(shape, dtype=dtype) for shape in shapes]
        assert_same_function(ours, peer, *inputs, twice=False)


def test_the_loss(small_losses):
    x, weight = (torch.randn(rows, 4, requires_grad=True) for rows in (5, 37))
    labels = torch.tensor([0, 36, -100, 3, 3])
    with failing():
        found = nonlin.linear_cross_entropy(x, weight, labels, label_smoothing=0.1)
    expected = F.cross_entropy(F.linear(x, weight), labels, label_smoothing=0.1)
    torch.testing.assert_close(
        *[(y, torch.autograd.grad(y, [x, weight])) for y in (found, expected)]
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_backward_has_the_mask_of_dropouts_kernel(dtype):
    x = torch.ones(70, 400, dtype=dtype)[:, :300].requires_grad_()
    with failing(after=1):
        result = nonlin.dropout(x, 0.3)
        assert torch.equal(torch.autograd.grad(result.sum(), x)[0], result)
