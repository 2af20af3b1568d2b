"""The losses on both sides of the size from which they use kernels."""

import pytest
import torch
import torch.nn.functional as F

import nonlin

CLASSES = 1024


@pytest.mark.parametrize(("tokens", "uses_kernels"), [(511, False), (512, True)])
def test_values_and_gradients(tokens, uses_kernels):
    x, weight = (torch.randn(rows, 8, requires_grad=True) for rows in (tokens, CLASSES))
    labels = torch.randint(CLASSES, (tokens,))
    expected = F.cross_entropy(F.linear(x, weight), labels)
    gradients = torch.autograd.grad(expected, [x, weight])
    for found in (
        nonlin.linear_cross_entropy(x, weight, labels),
        nonlin.cross_entropy(F.linear(x, weight), labels),
    ):
        assert ("Nonlin" in found.grad_fn.name()) == uses_kernels
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(torch.autograd.grad(found, [x, weight]), gradients)


@pytest.mark.parametrize("tokens", [4, 512])
def test_an_activation_that_is_not_pointwise_is_refused_at_any_size(tokens):
    operands = torch.ones(tokens, 8), torch.ones(CLASSES, 8), torch.zeros(tokens).long()
    with pytest.raises(nonlin.FormulaError):
        nonlin.linear_cross_entropy(*operands, activation=lambda z: z - z.mean(-1, keepdim=True))


def test_export_with_a_batch_on_either_side():
    module, batch = (
        nonlin.nn.LinearCrossEntropyLoss(8, CLASSES),
        torch.export.Dim("batch", max=9999),
    )
    small, large = ((torch.randn(n, 8), torch.randint(CLASSES, (n,))) for n in (4, 600))
    exported = torch.export.export(module, large, dynamic_shapes=({0: batch}, {0: batch}))
    torch.testing.assert_close(exported.module()(*small), module(*small))


def test_fx_traces_it():
    module = nonlin.nn.LinearCrossEntropyLoss(8, CLASSES)
    inputs = torch.randn(4, 8), torch.randint(CLASSES, (4,))
    torch.testing.assert_close(torch.fx.symbolic_trace(module)(*inputs), module(*inputs))
