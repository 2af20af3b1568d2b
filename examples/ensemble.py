"""Many small networks as one batched model, which trains far faster than they would one by one."""

import copy
import itertools

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn


class Linear(nn.Module):
    """From (networks, rows, inputs) to (networks, rows, outputs)."""

    def __init__(self, networks, inputs, outputs, gain=1.0):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(networks, inputs, outputs) * gain / inputs**0.5)
        self.bias = nn.Parameter(torch.zeros(networks, 1, outputs))

    def forward(self, x):
        return torch.baddbmm(self.bias, x.expand(len(self.weight), -1, -1), self.weight)


def perceptrons(networks, widths, activation, gain=1.0, gated=False):
    """Linear layers with a copy of `activation` between them. Equal sizes get equal weights."""
    torch.manual_seed(0)
    layers = []
    for inputs, outputs in itertools.pairwise(widths[:-1]):
        linear = Linear(networks, inputs, 2 * outputs if gated else outputs, gain)
        layers += [linear, copy.deepcopy(activation)]
    return nn.Sequential(*layers, Linear(networks, *widths[-2:]))


def train(optimiser, loss, steps):
    """`loss()` returns one loss per network. Their sum gives each network its own gradient."""
    for _ in range(steps):
        optimiser.zero_grad()
        loss().sum().backward()
        optimiser.step()


def cross_entropy(model, x, y, batch=32):
    """Each network's loss on a random batch of its own."""
    rows = torch.randint(len(x), (len(model[0].weight), batch))
    return F.cross_entropy(model(x[rows]).mT, y[rows], reduction="none").mean(1)


@torch.no_grad()
def accuracy(model, x, y):
    """Each network's accuracy, in percent."""
    return 100 * (model(x).argmax(-1) == y).float().mean(1)


def split(x, y):
    """Training rows and test rows, each as (x, y), standardised by the training rows."""
    x, test_x, y, test_y = map(torch.tensor, train_test_split(x, y, stratify=y, random_state=0))
    # The digits' corner pixels hardly vary, and would otherwise be blown up.
    mean, std = x.mean(0), x.std(0).clamp(min=0.1 * x.std(0).median())
    return (((x - mean) / std).float(), y), (((test_x - mean) / std).float(), test_y)


def digits():
    return split(*load_digits(return_X_y=True))
