"""Sending small blocks down the sparse path or the dense one, and seeing which they took."""

from contextlib import contextmanager
from unittest import mock

import torch

from nonlin.kernels import sparse as kernels


@contextmanager
def sparse_up_to(density):
    """Blocks of any size skip up to this density. Gives a list that grows at each sparse call."""
    calls, per_token = [], kernels.per_token

    def counted(pattern, *others):
        calls.append(pattern.entries)
        return per_token(pattern, *others)

    with mock.patch.multiple(
        kernels, LEAST_WORK=1, greatest_density=lambda *sizes: density, per_token=counted
    ):
        yield calls


def quieted(layer):
    """A projection of which about a tenth of the outputs are positive, for normal inputs."""
    with torch.no_grad():
        layer.weight.normal_(0, layer.in_features**-0.5)
        layer.bias.normal_(-1.3, 0.2)
    return layer
