"""Modules that draw random numbers in training."""

import torch
from torch import Tensor

from nonlin.activations import random
from nonlin.activations.activation import Activation


class Dropout(torch.nn.Dropout):
    """`nonlin.dropout` as a `torch.nn.Dropout`."""

    def forward(self, input: Tensor) -> Tensor:
        return random.dropout(input, self.p, self.training, self.inplace)


class AlphaDropout(torch.nn.AlphaDropout):
    """`nonlin.alpha_dropout` as a `torch.nn.AlphaDropout`, which never works in place."""

    def forward(self, input: Tensor) -> Tensor:
        return random.alpha_dropout(input, self.p, self.training)


class StochasticGate(torch.nn.Module):
    """Keeps x with probability P(x) in training, and returns x · P(x) in evaluation."""

    def __init__(self, probability: str | Activation = "normal") -> None:
        super().__init__()
        self.probability = random.distribution(probability)

    def forward(self, input: Tensor) -> Tensor:
        return random.stochastic_gate(input, self.probability, self.training)

    def extra_repr(self) -> str:
        return self.probability.text
