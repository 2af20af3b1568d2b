"""Estimating whether a network has been trained and has learned, so that remedies can keep it."""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nonlin.health.sampling import subsample
from nonlin.health.totals import Totals
from nonlin.models.survey import BatchNorm
from nonlin.ops.guard import version

_SIDE, _MAX_MATRICES, _MANY_WRITES = 192, 6, 20
_ROWS = 1024
# The largest singular value of random weights lies within a few percent of a known edge.
_BEYOND_EDGE = 1.25


@torch.no_grad()
def look_trained(weights: Iterable[Tensor]) -> bool:
    """Whether the weights have a high version counter, or a singular value too large for chance."""
    plain = [each for each in weights if type(each) is nn.Parameter and not each.is_meta]
    if any(not each.is_inference() and version(each) >= _MANY_WRITES for each in plain):
        return True
    matrices = (each.flatten(1) for each in plain if each.ndim > 1)
    for matrix in itertools.islice((m for m in matrices if min(m.shape) >= 8), _MAX_MATRICES):
        part = matrix[:_SIDE, :_SIDE].real.cpu().double()
        part = part - part.mean()
        edge = float(part.std()) * sum(side**0.5 for side in part.shape)
        if edge > 1e-12 and torch.linalg.matrix_norm(part, 2) > _BEYOND_EDGE * edge:
            return True
    return False


class BatchLoss(NamedTuple):
    """A batch's unweighted mean loss, and the loss of the best constant prediction."""

    loss: float
    constant: float
    # A classifier's loss if all its logits were equal.
    uniform: float | None = None


def batch_loss(name: str, x: Tensor, target: Tensor, ignore_index: int) -> BatchLoss | None:
    """Compute the losses from the arguments of the torch loss function `name`."""
    if name in ("cross_entropy", "nll_loss"):
        return _classification_loss(x, target, ignore_index) if x.ndim > 1 else None
    if name == "kl_div" or x.shape != target.shape or not x.ndim or len(x) < 2 or x.is_complex():
        return None
    x, target = x.float(), target.float()
    if not name.startswith("binary"):
        return BatchLoss(float((x - target).square().mean()), float(target.var(0).mean()))
    shares = target.mean(0)
    constant = float((torch.special.entr(shares) + torch.special.entr(1 - shares)).mean())
    if name == "binary_cross_entropy":
        return BatchLoss(float(F.binary_cross_entropy(x, target)), constant)
    return BatchLoss(float(F.binary_cross_entropy_with_logits(x, target)), constant, math.log(2))


def _classification_loss(x: Tensor, target: Tensor, ignore_index: int) -> BatchLoss | None:
    classes, rows = x.shape[1], x.movedim(1, -1).flatten(0, -2)
    if target.is_floating_point():
        labels = subsample(target.movedim(1, -1).flatten(0, -2), 0, _ROWS).float()
        rows, shares = subsample(rows, 0, _ROWS), labels.mean(0)
    else:
        kept = subsample((target.flatten() != ignore_index).nonzero()[:, 0], 0, _ROWS)
        rows, labels = rows[kept], target.flatten()[kept].long()
        shares = labels.bincount() / max(len(labels), 1)
    if not len(rows):
        return None
    loss, constant = F.cross_entropy(rows.float(), labels), torch.special.entr(shares).sum()
    return BatchLoss(float(loss), float(constant), math.log(max(classes, 2)))


def has_learned(losses: Totals, share: float = 0.6) -> bool | None:
    """Whether the loss is under this share of a constant prediction's. None without a loss."""
    return losses["loss"] < share * losses["constant"] if losses["constant"] else None


def new_norms_in_evaluation(model: nn.Module) -> list[str]:
    """The BatchNorms that are in eval mode while their running statistics are still initial."""
    return [
        path
        for path, module in model.named_modules()
        if isinstance(module, BatchNorm)
        and not module.training
        and module.running_mean is not None
        and module.running_var is not None
        and not (module.running_mean.any() or (module.running_var != 1).any())
    ]
