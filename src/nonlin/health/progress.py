"""Whether a network has been trained, and has learned: then its weights are worth keeping."""

import itertools
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from nonlin.ops.guard import version

_SIDE, _MOST_MATRICES, _MANY_WRITES = 192, 6, 20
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
        part = matrix[:_SIDE, :_SIDE].cpu().double()
        part = part - part.mean()
        edge = float(part.std()) * sum(side**0.5 for side in part.shape)
        if edge > 1e-12 and torch.linalg.matrix_norm(part, 2) > _BEYOND_EDGE * edge:
            return True
    return False


def has_learned(fit: Mapping[str, float]) -> bool | None:
    """Whether the loss is well below that of a constant prediction. None without a known loss."""
    return fit["loss"] < 0.6 * fit["guess"] if fit.get("guess") else None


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
