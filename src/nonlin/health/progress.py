"""Whether a network has been trained, and has learned: then its weights are worth keeping."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nonlin.health.sampling import spread
from nonlin.ops.guard import version

_SIDE, _MOST_MATRICES, _MANY_WRITES = 192, 6, 20
_ROWS = 1024
# The largest singular value of random weights lies within a few percent of a known edge.
_BEYOND_EDGE = 1.25


@torch.no_grad()
def look_trained(weights: Iterable[Tensor]) -> bool:
    """Whether they have often been written, or have directions that random ones would not."""
    plain = [each for each in weights if type(each) is nn.Parameter and not each.is_meta]
    if any(not each.is_inference() and version(each) >= _MANY_WRITES for each in plain):
        return True
    matrices = (each.flatten(1) for each in plain if each.ndim > 1)
    for matrix in itertools.islice((m for m in matrices if min(m.shape) >= 8), _MOST_MATRICES):
        part = matrix[:_SIDE, :_SIDE].real.cpu().double()
        part = part - part.mean()
        edge = float(part.std()) * sum(side**0.5 for side in part.shape)
        if edge > 1e-12 and torch.linalg.matrix_norm(part, 2) > _BEYOND_EDGE * edge:
            return True
    return False


class Fit(NamedTuple):
    """A batch's mean loss without any weights, and that of the best constant prediction."""

    loss: float
    guess: float
    # A classifier's loss if all its logits were equal.
    even: float | None = None


def fit_of(name: str, x: Tensor, target: Tensor, ignore_index: int) -> Fit | None:
    """For the arguments of the loss that has this name in torch."""
    if name in ("cross_entropy", "nll_loss"):
        return _fit_of_classes(x, target, ignore_index) if x.ndim > 1 else None
    if name == "kl_div" or x.shape != target.shape or not x.ndim or len(x) < 2 or x.is_complex():
        return None
    x, target = x.float(), target.float()
    if not name.startswith("binary"):
        return Fit(float((x - target).square().mean()), float(target.var(0).mean()))
    shares = target.mean(0)
    guess = float((torch.special.entr(shares) + torch.special.entr(1 - shares)).mean())
    if name == "binary_cross_entropy":
        return Fit(float(F.binary_cross_entropy(x, target)), guess)
    return Fit(float(F.binary_cross_entropy_with_logits(x, target)), guess, math.log(2))


def _fit_of_classes(x: Tensor, target: Tensor, ignore_index: int) -> Fit | None:
    classes, rows = x.shape[1], x.movedim(1, -1).flatten(0, -2)
    if target.is_floating_point():
        labels = spread(target.movedim(1, -1).flatten(0, -2), 0, _ROWS).float()
        rows, shares = spread(rows, 0, _ROWS), labels.mean(0)
    else:
        kept = spread((target.flatten() != ignore_index).nonzero()[:, 0], 0, _ROWS)
        rows, labels = rows[kept], target.flatten()[kept].long()
        shares = labels.bincount() / max(len(labels), 1)
    if not len(rows):
        return None
    loss, guess = F.cross_entropy(rows.float(), labels), torch.special.entr(shares).sum()
    return Fit(float(loss), float(guess), math.log(max(classes, 2)))


def has_learned(fit: Mapping[str, float], share: float = 0.6) -> bool | None:
    """Whether the loss is under this share of a constant prediction's. None without a loss."""
    return fit["loss"] < share * fit["guess"] if fit.get("guess") else None


def new_norms_in_evaluation(model: nn.Module) -> list[str]:
    """The BatchNorms that would normalise by statistics which they have never gathered."""
    return [
        path
        for path, module in model.named_modules()
        if isinstance(module, nn.modules.batchnorm._BatchNorm)
        and not module.training
        and module.running_mean is not None
        and module.running_var is not None
        and not (module.running_mean.any() or (module.running_var != 1).any())
    ]
