"""Drop-in replacements for torch.nn's norms and softmaxes."""

from typing import Any

import torch
from torch import Tensor

from nonlin.activations import norms, softmaxes


class LayerNorm(torch.nn.LayerNorm):
    """`nonlin.layer_norm` as a `torch.nn.LayerNorm`."""

    def forward(self, input: Tensor) -> Tensor:
        return norms.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(torch.nn.RMSNorm):
    """`nonlin.rms_norm` as a `torch.nn.RMSNorm`. The weight starts at 1 - offset."""

    def __init__(
        self, *args: Any, offset: float = 0.0, round_first: bool = False, **kwargs: Any
    ) -> None:
        self.offset = offset
        self.round_first = round_first
        super().__init__(*args, **kwargs)

    def reset_parameters(self) -> None:
        if self.weight is not None:
            torch.nn.init.constant_(self.weight, 1 - self.offset)

    def forward(self, x: Tensor) -> Tensor:
        return norms.rms_norm(
            x,
            self.normalized_shape,
            self.weight,
            self.eps,
            offset=self.offset,
            round_first=self.round_first,
        )


class Softmax(torch.nn.Softmax):
    """`nonlin.softmax` as a `torch.nn.Softmax`."""

    def forward(self, input: Tensor) -> Tensor:
        if self.dim is None:  # torch then guesses a dimension, and warns.
            return super().forward(input)
        return softmaxes.softmax(input, self.dim)


class LogSoftmax(torch.nn.LogSoftmax):
    """`nonlin.log_softmax` as a `torch.nn.LogSoftmax`."""

    def forward(self, input: Tensor) -> Tensor:
        if self.dim is None:
            return super().forward(input)
        return softmaxes.log_softmax(input, self.dim)
