"""The loss through the GPU's kernels, with rows that they hold and rows that they sweep."""

import pytest
import torch
import torch.nn.functional as F

import nonlin

pytestmark = pytest.mark.usefixtures("through_triton", "small_losses")


@pytest.mark.parametrize("classes", [37, 20_001])
def test_value_and_gradients(classes):
    x, weight = (torch.randn(rows, 4, requires_grad=True) for rows in (5, classes))
    labels = torch.tensor([0, classes - 1, -100, 3, 3])
    options = {"weight": torch.rand(classes), "label_smoothing": 0.1}
    found = nonlin.linear_cross_entropy(x, weight, labels, activation="5 * tanh(x / 5)", **options)
    expected = F.cross_entropy(5 * torch.tanh(F.linear(x, weight) / 5), labels, **options)
    torch.testing.assert_close(
        *[(y, torch.autograd.grad(y, [x, weight])) for y in (found, expected)]
    )
