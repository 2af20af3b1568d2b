"""The labels of a batch, with their weights and the other settings of the loss."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nonlin.ops.guard import uses_kernel, uses_operator

# A kernel compares class indices as float32 numbers.
_MAX_CLASSES = 2**24


class Targets(NamedTuple):
    """The arguments of torch's `cross_entropy` after its input."""

    labels: Tensor
    weight: Tensor | None = None
    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0

    def are_supported(self, rows: tuple[int, ...], classes: int, device: torch.device) -> bool:
        """Whether the kernels support these targets. Others go to torch, which may raise."""
        labels, weight, ignore_index, reduction, smoothing = self
        if type(labels) is not Tensor or labels.is_nested or labels.layout != torch.strided:
            return False
        if (labels.dtype, labels.shape, labels.device) != (torch.int64, rows, device):
            return False
        if weight is not None and not (
            isinstance(weight, Tensor)
            and (uses_kernel(weight) or uses_operator(weight))
            and (weight.shape, weight.device, weight.requires_grad) == ((classes,), device, False)
        ):
            return False
        return (
            labels.numel() > 0
            and 2 <= classes <= _MAX_CLASSES
            and type(ignore_index) is int
            and -(2**63) <= ignore_index < 2**63
            and reduction in ("mean", "sum", "none")
            and isinstance(smoothing, int | float)
            and 0 <= smoothing <= 1
        )

    def copied(self) -> "Targets":
        """A copy that the caller's in-place changes cannot affect, with float32 weights."""
        weight = None if self.weight is None else self.weight.to(torch.float32, copy=True)
        return self._replace(labels=self.labels.clone(), weight=weight)

    def flat(self) -> "Targets":
        return self._replace(labels=self.labels.flatten())

    def in_torch(self, logits: Tensor) -> Tensor:
        """The loss from `F.cross_entropy`, for logits with the classes in dimension 1."""
        labels, weight, ignore_index, reduction, smoothing = self
        return F.cross_entropy(
            logits, labels, weight, None, ignore_index, None, reduction, smoothing
        )

    def table(self, classes: int) -> tuple[Tensor, Tensor]:
        """Each token's label and weight, and the number by which the losses' sum is divided.

        The table is float32, of shape (2, tokens, 1). An ignored token has the label -1 and the
        weight 0. Nothing here synchronises a GPU.
        """
        labels = self.labels.reshape(-1, 1)
        is_counted = labels != self.ignore_index
        indices = labels * is_counted
        if labels.is_cpu:
            for label in map(int, indices.aminmax()):
                if not 0 <= label < classes:
                    raise IndexError(f"Target {label} is out of bounds.")
        weights = is_counted.float()
        # On a GPU, gather is what catches an out-of-range label.
        if self.weight is not None or not labels.is_cpu:
            by_class = weights.new_ones(classes) if self.weight is None else self.weight
            weights = by_class.view(-1, 1).gather(0, indices).where(is_counted, 0)
        divisor = weights.sum() if self.reduction == "mean" else weights.new_ones(())
        return torch.stack([labels.where(is_counted, -1), weights]), divisor
