"""Checking that a model's last activation suits its loss and its targets."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from nonlin.health import remedies
from nonlin.health.curve import Curve
from nonlin.health.findings import LOSS, Finding, Severity
from nonlin.health.progress import batch_loss
from nonlin.health.totals import Totals
from nonlin.models.mode import tensors_in

# Functions that keep all or nearly all of a tensor's values.
_VALUE_PRESERVING = frozenset(
    "view reshape flatten squeeze unsqueeze transpose permute contiguous getitem clone to float "  # noqa: SIM905
    "double dropout".split()
)
_AVERAGING = re.compile(r"mean|amax|stack|cat|.*_pool\dd")
_ON_LOGITS = {"cross_entropy": "softmax", "binary_cross_entropy_with_logits": "sigmoid"}
_ON_VALUES = frozenset({"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "sub", "rsub"})
_LOSSES = frozenset({*_ON_LOGITS, *_ON_VALUES, "nll_loss", "kl_div", "binary_cross_entropy"})
# Logits that can differ by no more than this never give a confident prediction.
_MIN_LOGIT_RANGE = 6.01
# This share of the targets may be outside the output's range by more than this many standard
# deviations.
_OUTSIDE_SHARE, _MARGIN = 0.05, 0.05


class LastActivation(NamedTuple):
    """The activation or softmax that a tensor came from, with no layer in between."""

    site: str
    activation: str
    # Called after the pass, when it is known how often each module has run.
    remedy: Callable[[], str]
    # None for a softmax, which has these instead: its input's shape, its `dim`, and the activation
    # that its input came from.
    curve: Curve | None = None
    shape: tuple[int, ...] = ()
    dim: int = 0
    earlier: "LastActivation | None" = None

    @property
    def range(self) -> tuple[float, float]:
        if self.curve is None:
            return (0, 1) if self.activation == "softmax" else (-math.inf, 0)
        far = np.geomspace(8, 1e4, 64)
        with np.errstate(all="ignore"):
            y = self.curve(np.concatenate([-far, np.linspace(-8, 8, 257), far]))
        low, high = np.nanmin(y), np.nanmax(y)
        return -math.inf if low < -50 else float(low), math.inf if high > 50 else float(high)


class OutputChecker:
    """Tracks one pass, and adds to `findings` and `losses`, which cover all passes."""

    def __init__(self, findings: dict[str, Finding], losses: Totals) -> None:
        self._findings, self._losses = findings, losses
        self.last_activations = WeakTensorKeyDictionary()
        # The softmaxes that give the model's prediction. Low entropy is no fault in these.
        self.predictions: set[str] = set()

    def note(
        self, name: str, args: Any, kwargs: dict[str, Any], result: Any, in_loss: bool
    ) -> None:
        given = tensors_in([*args[:2], *[kwargs[k] for k in ("input", "target") if k in kwargs]])
        if not given or not isinstance(result, Tensor):
            return
        last = self.last_activations.get(given[0])
        if last is not None and _keeps_range(
            name, last, [*map(self.last_activations.get, given[1:])]
        ):
            self.last_activations[result] = last
        elif last is not None and last.curve is None and name == "log":
            self.last_activations[result] = last._replace(activation="log_softmax")
        elif name in _LOSSES and len(given) == 2 and given[1].numel():
            x, target = sorted(given, key=lambda each: not each.requires_grad)
            if name.endswith("sub") and not (in_loss and x.requires_grad != target.requires_grad):
                return
            self.check_prediction(x)
            self._check_loss(name, x.detach(), self.last_activations.get(x), target.detach())
            self._note_loss(name, x.detach(), target.detach(), kwargs.get("ignore_index", -100))

    def check_prediction(self, tensor: Tensor) -> None:
        """Check a tensor that the model returns or a loss consumes, if it is from a softmax."""
        last = self.last_activations.get(tensor)
        if last is None or last.curve is not None:
            return
        self.predictions.add(last.site)
        is_matrix = len(last.shape) == 2
        if is_matrix and last.shape[last.dim] == 1:
            evidence = f"A {last.activation} over one class is constant, whatever its input."
            self._add(last, "error", evidence, remedies.ONE_CLASS)
        elif last.dim == 0 and (is_matrix or (last.shape[1:] and "log" in last.activation)):
            evidence = f"The {last.activation} runs over the samples of a batch, not the classes."
            self._add(last, "warning", evidence, remedies.CLASS_DIMENSION)
        elif is_matrix and last.earlier is not None:
            self._check_logits(last.earlier, last.activation, "softmax")

    def _check_loss(
        self, name: str, x: Tensor, last: LastActivation | None, target: Tensor
    ) -> None:
        classes = x.shape[min(1, x.ndim - 1)] if x.ndim else 0
        if name == "cross_entropy" and classes == 1:
            evidence = "cross_entropy over one class is zero, whatever the logits are."
            self._add(last, "error", evidence, remedies.ONE_CLASS)
        elif name in _ON_LOGITS and last is not None:
            self._check_logits(last, name, _ON_LOGITS[name])
        elif name in ("nll_loss", "kl_div") and float(x.amax()) > 1e-3:
            evidence = f"{name} takes log-probabilities, but gets values up to {x.amax():.3g}."
            remedy = remedies.LOGARITHM if last and not last.curve else remedies.LOG_SOFTMAX
            self._add(last, "error", evidence, remedy)
        elif name in _ON_VALUES and last is not None and target.numel() > 1:
            (low, high), values = last.range, target.float()
            margin = _MARGIN * float(values.std())
            share = float(((values < low - margin) | (values > high + margin)).float().mean())
            if share > _OUTSIDE_SHARE:
                evidence = (
                    f"{last.activation} gives values from {low:.3g} to {high:.3g}, and "
                    f"{share:.0%} of the targets are outside that range."
                )
                self._add(last, "warning", evidence, last.remedy(), share)

    def _check_logits(self, last: LastActivation, consumer: str, built_in: str) -> None:
        low, high = last.range
        if high - low <= _MIN_LOGIT_RANGE:
            effect = f"which applies its own {built_in}, so no prediction can be confident"
        elif low > -0.5 and (
            built_in == "sigmoid" or (last.curve and last.curve.shape.is_rectifier)
        ):
            effect = "which takes logits, and here no logit can fall much below zero"
        else:
            return
        evidence = f"The output of {last.activation} goes into {consumer}, {effect}."
        self._add(last, "warning", evidence, last.remedy())

    def _note_loss(self, name: str, x: Tensor, target: Tensor, ignore_index: int) -> None:
        if (batch := batch_loss(name, x, target, ignore_index)) is None:
            return
        self._losses.add({"loss": batch.loss, "constant": batch.constant})
        if batch.uniform is not None and batch.loss > 3 * batch.uniform + 2:
            evidence = (
                f"The loss is {batch.loss:.3g}, where equal logits would give "
                f"{batch.uniform:.3g}: the predictions are confident and wrong. "
                f"The logits' std is {x.std():.3g}."
            )
            remedy = remedies.SMALLER_HEAD
            finding = Finding("huge_logits", LOSS, "warning", batch.loss, evidence, remedy)
            self._findings.setdefault(finding.kind, finding)

    def _add(
        self,
        last: LastActivation | None,
        severity: Severity,
        evidence: str,
        remedy: str,
        value: float = math.nan,
    ) -> None:
        site = LOSS if last is None else last.site
        self._findings.setdefault(
            site, Finding("output_activation", site, severity, value, evidence, remedy)
        )


def _keeps_range(name: str, last: LastActivation, others: list[LastActivation | None]) -> bool:
    """Whether this call's result stays within the activation's range, or close to it."""
    if name in _VALUE_PRESERVING or (
        last.curve is None and name in ("add", "clamp", "truediv", "div")
    ):
        return True
    # Some networks pool a ReLU's maps into their logits, and learn well.
    is_bounded = last.curve is None or last.curve.shape.squashes
    return bool(_AVERAGING.fullmatch(name)) and None not in others and is_bounded
