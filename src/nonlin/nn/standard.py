"""Drop-in replacements for torch.nn's pointwise activation modules.

Each is a subclass of torch's module that replaces only `forward`, so the constructor, attributes,
repr, state dict and `isinstance` checks are torch's.
"""

import torch
from torch import Tensor

from nonlin.activations.catalogue import exponential, others, rectifiers, saturating, self_gated


class Sigmoid(torch.nn.Sigmoid):
    """`nonlin.sigmoid` as a `torch.nn.Sigmoid`."""

    def forward(self, input: Tensor) -> Tensor:
        return saturating.sigmoid(input)


class Tanh(torch.nn.Tanh):
    """`nonlin.tanh` as a `torch.nn.Tanh`."""

    def forward(self, input: Tensor) -> Tensor:
        return saturating.tanh(input)


class Softsign(torch.nn.Softsign):
    """`nonlin.softsign` as a `torch.nn.Softsign`."""

    def forward(self, input: Tensor) -> Tensor:
        return saturating.softsign(input)


class Hardsigmoid(torch.nn.Hardsigmoid):
    """`nonlin.hardsigmoid` as a `torch.nn.Hardsigmoid`."""

    def forward(self, input: Tensor) -> Tensor:
        return saturating.hardsigmoid(input, inplace=self.inplace)


class Hardtanh(torch.nn.Hardtanh):
    """`nonlin.hardtanh` as a `torch.nn.Hardtanh`."""

    def forward(self, input: Tensor) -> Tensor:
        return saturating.hardtanh(input, self.min_val, self.max_val, inplace=self.inplace)


class LogSigmoid(torch.nn.LogSigmoid):
    """`nonlin.logsigmoid` as a `torch.nn.LogSigmoid`."""

    def forward(self, input: Tensor) -> Tensor:
        return saturating.logsigmoid(input)


class ReLU(torch.nn.ReLU):
    """`nonlin.relu` as a `torch.nn.ReLU`."""

    def forward(self, input: Tensor) -> Tensor:
        return rectifiers.relu(input, inplace=self.inplace)


class ReLU6(torch.nn.ReLU6):
    """`nonlin.relu6` as a `torch.nn.ReLU6`."""

    def forward(self, input: Tensor) -> Tensor:
        # The bounds are attributes that torch's module obeys, and quantisation tools move them.
        if (self.min_val, self.max_val) == (0, 6):
            return rectifiers.relu6(input, inplace=self.inplace)
        return saturating.hardtanh(input, self.min_val, self.max_val, inplace=self.inplace)


class LeakyReLU(torch.nn.LeakyReLU):
    """`nonlin.leaky_relu` as a `torch.nn.LeakyReLU`."""

    def forward(self, input: Tensor) -> Tensor:
        return rectifiers.leaky_relu(input, self.negative_slope, inplace=self.inplace)


class PReLU(torch.nn.PReLU):
    """`nonlin.prelu` as a `torch.nn.PReLU`."""

    def forward(self, input: Tensor) -> Tensor:
        return rectifiers.prelu(input, self.weight)


class RReLU(torch.nn.RReLU):
    """`nonlin.rrelu` as a `torch.nn.RReLU`."""

    def forward(self, input: Tensor) -> Tensor:
        return rectifiers.rrelu(input, self.lower, self.upper, self.training, inplace=self.inplace)


class Threshold(torch.nn.Threshold):
    """`nonlin.threshold` as a `torch.nn.Threshold`."""

    def forward(self, input: Tensor) -> Tensor:
        return rectifiers.threshold(input, self.threshold, self.value, inplace=self.inplace)


class Softplus(torch.nn.Softplus):
    """`nonlin.softplus` as a `torch.nn.Softplus`."""

    def forward(self, input: Tensor) -> Tensor:
        return rectifiers.softplus(input, self.beta, self.threshold)


class ELU(torch.nn.ELU):
    """`nonlin.elu` as a `torch.nn.ELU`."""

    def forward(self, input: Tensor) -> Tensor:
        return exponential.elu(input, self.alpha, inplace=self.inplace)


class SELU(torch.nn.SELU):
    """`nonlin.selu` as a `torch.nn.SELU`."""

    def forward(self, input: Tensor) -> Tensor:
        return exponential.selu(input, inplace=self.inplace)


class CELU(torch.nn.CELU):
    """`nonlin.celu` as a `torch.nn.CELU`."""

    def forward(self, input: Tensor) -> Tensor:
        return exponential.celu(input, self.alpha, inplace=self.inplace)


class GELU(torch.nn.GELU):
    """`nonlin.gelu` as a `torch.nn.GELU`."""

    def forward(self, input: Tensor) -> Tensor:
        return self_gated.gelu(input, self.approximate)  # type: ignore[call-overload]


class SiLU(torch.nn.SiLU):
    """`nonlin.silu` as a `torch.nn.SiLU`."""

    def forward(self, input: Tensor) -> Tensor:
        return self_gated.silu(input, inplace=self.inplace)


class Mish(torch.nn.Mish):
    """`nonlin.mish` as a `torch.nn.Mish`."""

    def forward(self, input: Tensor) -> Tensor:
        return self_gated.mish(input, inplace=self.inplace)


class Hardswish(torch.nn.Hardswish):
    """`nonlin.hardswish` as a `torch.nn.Hardswish`."""

    def forward(self, input: Tensor) -> Tensor:
        return self_gated.hardswish(input, inplace=self.inplace)


class Softshrink(torch.nn.Softshrink):
    """`nonlin.softshrink` as a `torch.nn.Softshrink`."""

    def forward(self, input: Tensor) -> Tensor:
        return others.softshrink(input, self.lambd)


class Hardshrink(torch.nn.Hardshrink):
    """`nonlin.hardshrink` as a `torch.nn.Hardshrink`."""

    def forward(self, input: Tensor) -> Tensor:
        return others.hardshrink(input, self.lambd)


class Tanhshrink(torch.nn.Tanhshrink):
    """`nonlin.tanhshrink` as a `torch.nn.Tanhshrink`."""

    def forward(self, input: Tensor) -> Tensor:
        return others.tanhshrink(input)


class Identity(torch.nn.Identity):
    """Returns its input itself, as `torch.nn.Identity` does."""
