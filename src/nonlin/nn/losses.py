"""Drop-in replacements for torch.nn's cross-entropy losses."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from nonlin.activations import losses


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    """`nonlin.cross_entropy` as a `torch.nn.CrossEntropyLoss`."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return losses.cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )


class LinearCrossEntropyLoss(torch.nn.Module):
    """`nonlin.linear_cross_entropy` with its own head, `linear`.

    It has the arguments and the state dict of torch's module of this name, and `activation`.
    """

    weight: Tensor | None

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        out_features: tuple[int, ...] = (),
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        reduction: str = "mean",
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        options: object = None,
        activation: str | Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__()
        if weight is not None and weight.shape != (num_classes,):
            raise RuntimeError(
                f"weight needs the shape ({num_classes},), not {tuple(weight.shape)}."
            )
        if not 0 <= label_smoothing <= 1:
            raise RuntimeError(f"label_smoothing must be from 0 to 1, but got {label_smoothing}.")
        self.num_classes, self.out_features, self.options = num_classes, out_features, options
        self.reduction, self.ignore_index = reduction, ignore_index
        self.label_smoothing, self.activation = label_smoothing, activation
        self.register_buffer("weight", weight)
        outputs = num_classes * math.prod(out_features)
        self.linear = torch.nn.Linear(in_features, outputs, bias, device, dtype)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        shape, bias = (self.num_classes, *self.out_features), self.linear.bias
        return losses.linear_cross_entropy(
            input,
            self.linear.weight.view(*shape, -1),
            target,
            linear_bias=None if bias is None else bias.view(shape),
            weight=self.weight,
            reduction=self.reduction,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            activation=self.activation,
        )
