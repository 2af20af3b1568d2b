"""The loss of some rows of logits, and its gradient."""

import functools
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


def _variables(*names: str) -> list[Node]:
    return [Node("parameter", value=f"loss {name}") for name in names]


# One value for each class.
_CLASS, _CLASS_WEIGHT = _COLUMNS = _variables("class", "class weight")
# A token's label and weight. Then the parts of the target probability that go to the label and,
# with label smoothing, to each class, and the sum of the class weights.
_LABEL, _WEIGHT, _LABEL_SHARE, _CLASS_SHARE, _TOTAL_WEIGHT = _TARGETS = _variables(
    "label", "weight", "label share", "class share", "total weight"
)
# What backward needs of each token.
_PEAK, _INVERSE_TOTAL, _GRAD_LOSS = _SAVED = _variables("peak", "inverse total", "grad")

_IS_LABEL = _CLASS.equals(_LABEL)
_LABEL_WEIGHT = _WEIGHT * _LABEL_SHARE
# The weight that label smoothing gives each class.
_SMOOTHING_WEIGHT = where(_LABEL < 0, 0, _CLASS_SHARE)


class Rows:
    """Cross-entropy of formula(logits, *parameters). `table` comes from `Targets.table`.

    The arithmetic on each token's statistics is in kernels too, because dozens of small torch
    operations would cost more than the main kernel does on a small batch.
    """

    def __init__(
        self, formula: Formula, parameters: Sequence[Any], targets: Targets, classes: int
    ) -> None:
        self.formula, self.parameters = formula, parameters
        smoothing = float(targets.label_smoothing)
        self.smooths = smoothing > 0
        weight = targets.weight if self.smooths else None
        indices = torch.arange(classes, dtype=torch.float32, device=targets.labels.device)
        self.columns = [indices, 1.0 if weight is None else weight]
        total_weight = float(classes) if weight is None else weight.sum()
        self.shares = [1 - smoothing, smoothing / classes, total_weight]

    def losses(self, logits: Tensor, table: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        """Each row's loss and, for backward, its maximum and 1 / Σ exp(logit - maximum)."""
        label, weight = table.unbind()
        values = [logits, *self.parameters, *self.columns, label]
        peak, *sums = launch(_statistics(self.formula, self.smooths), values)
        losses, inverse_total = launch(_loss(self.smooths), [label, weight, *self.shares, *sums])
        return losses.view(-1), (peak, inverse_total)

    def gradients(
        self,
        logits: Tensor,
        table: Tensor,
        saved: Sequence[Tensor],
        grad_losses: Tensor,
        needed: Sequence[bool],
        overwrite: bool,
    ) -> Sequence[Tensor]:
        """The gradient of the logits, and of each parameter whose gradient is `needed`."""
        values = [logits, *self.parameters, *self.columns, *table.unbind(), *self.shares]
        values += [*saved, grad_losses.unsqueeze(1)]
        formula = _gradient(self.formula, self.smooths, (True, *needed))
        if any(needed) or not overwrite:
            return launch(formula, values)
        launch_into(formula, values, [logits])
        return [logits]


def _statistics(formula: Formula, smooths: bool) -> Formula:
    """Each row's maximum, sum of exponentials, logit of the label, and weighted sum of logits.

    A kernel sums the gradient of a broadcast operand to that operand's shape. So declaring these
    outputs as gradients of the label, which has one value for each row, sums them by row.
    """
    if (key := ("loss statistics", smooths)) not in formula.cache:
        peak = row_max(formula.body)
        # The row's maximum is subtracted, so that a large common offset costs no precision.
        # `decay` is exp for arguments that are not positive.
        shifted = formula.body - peak
        terms = [where(_CLASS.equals(0), peak, 0), Node("decay", shifted)]
        terms += [where(_IS_LABEL, shifted, 0), *[shifted * _CLASS_WEIGHT] * smooths]
        variables = [*formula.variables, *_COLUMNS, _LABEL]
        formula.cache[key] = Formula(variables, terms, [len(variables) - 1] * len(terms))
    return formula.cache[key]


@functools.cache
def _loss(smooths: bool) -> Formula:
    """A token's loss, from the sums of `_statistics`."""
    total, picked, weighted = sums = _variables("total", "picked", "weighted")
    logarithm = Node("log", total)
    loss = _LABEL_WEIGHT * (logarithm - picked)
    if smooths:
        loss += _CLASS_SHARE * (logarithm * _TOTAL_WEIGHT - weighted)
    return Formula([*_TARGETS, *sums[: 2 + smooths]], [where(_LABEL < 0, 0, loss), 1 / total])


def _gradient(formula: Formula, smooths: bool, needed: tuple[bool, ...]) -> Formula:
    if (key := ("loss gradient", smooths, needed)) not in formula.cache:
        label, smoothing = _LABEL_WEIGHT * _GRAD_LOSS, _SMOOTHING_WEIGHT * _GRAD_LOSS
        scale = (label + smoothing * _TOTAL_WEIGHT if smooths else label) * _INVERSE_TOTAL
        outer = Node("decay", formula.body - _PEAK) * scale - where(_IS_LABEL, label, 0)
        outer = outer - smoothing * _CLASS_WEIGHT if smooths else outer
        targets = list(compress(range(len(needed)), needed))
        outputs = [times(outer, derivative(formula.body, formula.variables[i])) for i in targets]
        variables = [*formula.variables, *_COLUMNS, *_TARGETS, *_SAVED]
        formula.cache[key] = Formula(variables, outputs, targets)
    return formula.cache[key]
