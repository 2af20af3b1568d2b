"""The loss of some rows of logits, and its gradient: one row kernel and one pointwise kernel."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from nonlin.formula import Formula
from nonlin.formula.calculus import derivative
from nonlin.formula.graph import Node, where
from nonlin.formula.primitives import times
from nonlin.formula.reductions import row_max
from nonlin.kernels.launcher import launch, launch_into
from nonlin.ops.loss.targets import Targets

_CLASS, _CLASS_WEIGHT, _LABEL, _PEAK, _SCALE, _LABEL_WEIGHT, _SMOOTHING_WEIGHT = (
    Node("parameter", value=f"loss {name}")
    for name in ("class", "class weight", "label", "peak", "scale", "label weight", "smoothing")
)
_IS_LABEL = _CLASS.equals(_LABEL)


class Rows:
    """Cross-entropy of formula(logits, *parameters). `table` comes from `Targets.table`."""

    def __init__(
        self, formula: Formula, parameters: Sequence[Any], targets: Targets, classes: int
    ) -> None:
        self.formula, self.parameters = formula, parameters
        self.smooths = targets.label_smoothing > 0
        weight = None if targets.weight is None else targets.weight.float()
        self.total_weight = classes if weight is None else weight.sum()
        indices = torch.arange(classes, dtype=torch.float32, device=targets.labels.device)
        self.columns = [indices, weight if weight is not None and self.smooths else 1.0]

    def losses(self, logits: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's loss, and its maximum and sum of exponentials for backward."""
        label, label_weight, smoothing_weight = table.split(1, dim=1)
        values = [logits, *self.parameters, *self.columns, label.contiguous()]
        peak, total, picked, *weighted = launch(_statistics(self.formula, self.smooths), values)
        # The row's maximum is subtracted, so that a large common offset costs no precision.
        logarithm = total.log()
        losses = label_weight * (logarithm - picked)
        if self.smooths:
            losses += smoothing_weight * (logarithm * self.total_weight - weighted[0])
        is_ignored = (label_weight == 0) & (smoothing_weight == 0)
        return losses.masked_fill_(is_ignored, 0).view(-1), torch.cat([peak, total], 1)

    def gradients(
        self,
        logits: Tensor,
        table: Tensor,
        statistics: Tensor,
        grad_losses: Tensor,
        needed: Sequence[bool],
        overwrite: bool,
    ) -> Sequence[Tensor]:
        """The gradient of the logits, and of each parameter whose gradient is `needed`."""
        label, peak, total = table[:, :1], statistics[:, :1], statistics[:, 1:]
        label_weight, smoothing_weight = (table[:, 1:] * grad_losses.reshape(-1, 1)).split(1, dim=1)
        scale = (label_weight + smoothing_weight * self.total_weight) / total
        rows = [each.contiguous() for each in (label, peak, scale, label_weight, smoothing_weight)]
        values = [logits, *self.parameters, *self.columns, *rows]
        formula = _gradient(self.formula, self.smooths, (True, *needed))
        if any(needed) or not overwrite:
            return launch(formula, values)
        launch_into(formula, values, [logits])
        return [logits]


def _statistics(formula: Formula, smooths: bool) -> Formula:
    """The row statistics. They are declared as gradients of the label, so each is summed by row."""
    if (key := ("loss statistics", smooths)) not in formula.cache:
        peak = row_max(formula.body)
        shifted = formula.body - peak
        terms = [where(_IS_LABEL, peak, 0), Node("decay", shifted), where(_IS_LABEL, shifted, 0)]
        terms += [shifted * _CLASS_WEIGHT] * smooths
        variables = [*formula.variables, _CLASS, _CLASS_WEIGHT, _LABEL]
        formula.cache[key] = Formula(variables, terms, [len(variables) - 1] * len(terms))
    return formula.cache[key]


def _gradient(formula: Formula, smooths: bool, needed: tuple[bool, ...]) -> Formula:
    if (key := ("loss gradient", smooths, needed)) not in formula.cache:
        outer = Node("decay", formula.body - _PEAK) * _SCALE - where(_IS_LABEL, _LABEL_WEIGHT, 0)
        outer = outer - _SMOOTHING_WEIGHT * _CLASS_WEIGHT if smooths else outer
        targets = list(compress(range(len(needed)), needed))
        outputs = [times(outer, derivative(formula.body, formula.variables[i])) for i in targets]
        more = _CLASS, _CLASS_WEIGHT, _LABEL, _PEAK, _SCALE, _LABEL_WEIGHT, _SMOOTHING_WEIGHT
        formula.cache[key] = Formula([*formula.variables, *more], outputs, targets)
    return formula.cache[key]
