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

_CLASS, _CLASS_WEIGHT, _LABEL, _PEAK, _SCALE, _OWN, _SPREAD = (
    Node("parameter", value=f"loss {name}")
    for name in ("class", "class weight", "label", "peak", "scale", "own", "spread")
)
_IS_LABEL = _CLASS.equals(_LABEL)


class Rows:
    """Cross-entropy of `formula` of the logits and `parameters`. `table` is that of `Targets`."""

    def __init__(
        self, formula: Formula, parameters: Sequence[Any], targets: Targets, classes: int
    ) -> None:
        self.formula, self.parameters, self.smooths = (
            formula,
            parameters,
            targets.label_smoothing > 0,
        )
        weight = None if targets.weight is None else targets.weight.float()
        self.total_weight = classes if weight is None else weight.sum()
        indices = torch.arange(classes, dtype=torch.float32, device=targets.labels.device)
        self.columns = [indices, weight if weight is not None and self.smooths else 1.0]

    def losses(self, logits: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's loss, and two columns that its gradient needs."""
        label, own, spread = table.split(1, dim=1)
        values = [logits, *self.parameters, *self.columns, label.contiguous()]
        peak, total, picked, *weighted = launch(_statistics(self.formula, self.smooths), values)
        # Logits count from their peak, so that a large common offset costs no precision.
        logarithm = total.log()
        losses = own * (logarithm - picked)
        if self.smooths:
            losses += spread * (logarithm * self.total_weight - weighted[0])
        is_ignored = (own == 0) & (spread == 0)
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
        """Of the logits, and of each parameter for which one is `needed`."""
        label, peak, total = table[:, :1], statistics[:, :1], statistics[:, 1:]
        own, spread = (table[:, 1:] * grad_losses.reshape(-1, 1)).split(1, dim=1)
        scale = (own + spread * self.total_weight) / total
        rows = [each.contiguous() for each in (label, peak, scale, own, spread)]
        values = [logits, *self.parameters, *self.columns, *rows]
        formula = _gradient(self.formula, self.smooths, (True, *needed))
        if any(needed) or not overwrite:
            return launch(formula, values)
        launch_into(formula, values, [logits])
        return [logits]


def _statistics(formula: Formula, smooths: bool) -> Formula:
    """Sums along each row. The launcher takes them for gradients of the row's label."""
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
        outer = Node("decay", formula.body - _PEAK) * _SCALE - where(_IS_LABEL, _OWN, 0)
        outer = outer - _SPREAD * _CLASS_WEIGHT if smooths else outer
        targets = list(compress(range(len(needed)), needed))
        outputs = [times(outer, derivative(formula.body, formula.variables[i])) for i in targets]
        more = _CLASS, _CLASS_WEIGHT, _LABEL, _PEAK, _SCALE, _OWN, _SPREAD
        formula.cache[key] = Formula([*formula.variables, *more], outputs, targets)
    return formula.cache[key]
