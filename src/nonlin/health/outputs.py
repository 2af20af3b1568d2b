"""Whether a model's last activation suits its loss and its targets, and how well it fits them."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from nonlin.health import remedies
from nonlin.health.curve import Curve
from nonlin.health.findings import Finding, Severity

LOSS = "(the loss)"
# These keep a tensor's values, or all but a few.
_KEEPING = frozenset(
    "view reshape flatten squeeze unsqueeze transpose permute contiguous getitem clone to float "  # noqa: SIM905
    "double dropout".split()
)
_ON_LOGITS = {"cross_entropy": "softmax", "binary_cross_entropy_with_logits": "sigmoid"}
_ON_VALUES = frozenset({"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "sub", "rsub"})
_LOSSES = frozenset({*_ON_LOGITS, *_ON_VALUES, "nll_loss", "kl_div", "binary_cross_entropy"})
# Logits that can differ by no more than this never give a confident prediction.
_NARROW = 6.01
# So many targets may lie beyond the output's range, by so much of their deviation.
_BEYOND, _MARGIN = 0.05, 0.05


class Ending(NamedTuple):
    """The activation or softmax that a tensor came from, with no layer in between."""

    site: str
    activation: str
    remedy: str
    # None for a softmax, which has the shape of its input, its dimension, and what that came from.
    curve: Curve | None = None
    shape: tuple[int, ...] = ()
    dim: int = 0
    earlier: "Ending | None" = None

    @property
    def range(self) -> tuple[float, float]:
        if self.curve is None:
            return (0, 1) if self.activation == "softmax" else (-math.inf, 0)
        far = np.geomspace(8, 1e4, 64)
        with np.errstate(all="ignore"):
            y = self.curve(np.concatenate([-far, np.linspace(-8, 8, 257), far]))
        low, high = np.nanmin(y), np.nanmax(y)
        return -math.inf if low < -50 else float(low), math.inf if high > 50 else float(high)


class Outputs:
    """Follows one pass. It adds to the `findings` and the `fit` of all passes."""

    def __init__(self, findings: dict[str, Finding], fit: dict[str, float]) -> None:
        self._findings, self._fit = findings, fit
        self.endings = WeakTensorKeyDictionary()
        # The softmaxes that give the model's prediction, and may be as confident as they like.
        self.predicting: set[str] = set()

    def note(
        self, name: str, args: Any, kwargs: dict[str, Any], result: Any, in_loss: bool
    ) -> None:
        x, target = [*args, *[kwargs[k] for k in ("input", "target") if k in kwargs], None, None][
            :2
        ]
        if not isinstance(x, Tensor) or not isinstance(result, Tensor):
            return
        ending = self.endings.get(x)
        is_softmax = ending is not None and ending.curve is None
        if ending is not None and (name in _KEEPING or (is_softmax and name in ("add", "clamp"))):
            self.endings[result] = ending
        elif is_softmax and name == "log":
            self.endings[result] = ending._replace(activation="log_softmax")
        elif name in _LOSSES and isinstance(target, Tensor) and target.numel():
            if name.endswith("sub") and not (in_loss and x.requires_grad != target.requires_grad):
                return
            if not x.requires_grad and target.requires_grad:
                x, target = target, x
            self.predicts(x)
            self._check_loss(name, x.detach(), self.endings.get(x), target.detach())
            self._note_fit(name, x.detach(), target.detach(), result.detach(), kwargs)

    def predicts(self, tensor: Tensor) -> None:
        """The tensor is the model's output, or a loss takes it."""
        ending = self.endings.get(tensor)
        if ending is None or ending.curve is not None:
            return
        self.predicting.add(ending.site)
        if len(ending.shape) != 2:
            return
        if ending.shape[ending.dim] == 1:
            evidence = f"A {ending.activation} over one class is constant, whatever its input."
            self._add(ending, "error", evidence, remedies.ONE_CLASS)
        elif ending.dim == 0:
            evidence = f"The {ending.activation} runs over the samples of a batch, not the classes."
            self._add(ending, "warning", evidence, remedies.CLASS_DIMENSION)
        elif ending.earlier is not None:
            self._check_logits(ending.earlier, ending.activation, "softmax")

    def _check_loss(self, name: str, x: Tensor, ending: Ending | None, target: Tensor) -> None:
        classes = x.shape[min(1, x.ndim - 1)] if x.ndim else 0
        if name == "cross_entropy" and classes == 1:
            evidence = "cross_entropy over one class is zero, whatever the model gives."
            self._add(ending, "error", evidence, remedies.ONE_CLASS)
        elif name in _ON_LOGITS and ending is not None:
            self._check_logits(ending, name, _ON_LOGITS[name])
        elif name in ("nll_loss", "kl_div") and float(x.amax()) > 1e-3:
            evidence = f"{name} takes log-probabilities, but gets values up to {x.amax():.3g}."
            remedy = remedies.LOGARITHM if ending and not ending.curve else remedies.LOG_SOFTMAX
            self._add(ending, "error", evidence, remedy)
        elif name in _ON_VALUES and ending is not None and target.numel() > 1:
            (low, high), values = ending.range, target.float()
            margin = _MARGIN * float(values.std())
            share = float(((values < low - margin) | (values > high + margin)).float().mean())
            if share > _BEYOND:
                evidence = (
                    f"{ending.activation} gives values from {low:.3g} to {high:.3g}, and "
                    f"{share:.0%} of the targets lie beyond."
                )
                self._add(ending, "warning", evidence, ending.remedy, share)

    def _check_logits(self, ending: Ending, user: str, own: str) -> None:
        low, high = ending.range
        if high - low <= _NARROW:
            effect = f"which applies its own {own}, so no prediction can be confident"
        elif low > -0.5 and (
            own == "sigmoid" or (ending.curve and ending.curve.shape.is_rectifier)
        ):
            effect = "which takes logits, and here no logit can fall much below zero"
        else:
            return
        evidence = f"The output of {ending.activation} goes into {user}, {effect}."
        self._add(ending, "warning", evidence, ending.remedy)

    def _note_fit(
        self, name: str, x: Tensor, target: Tensor, loss: Tensor, kwargs: dict[str, Any]
    ) -> None:
        """The loss, and that of the best constant prediction."""
        if name in _ON_VALUES:
            if x.shape == target.shape and x.ndim and len(x) > 1:
                errors, values = (x - target).float(), target.float()
                self._add_fit(float(errors.square().mean()), float(values.var(0).mean()))
            return
        if name == "kl_div":
            return
        classes, value = x.shape[min(1, x.ndim - 1)] if x.ndim else 1, float(loss.mean())
        if name.startswith("binary"):
            shares = torch.stack([share := target.float().mean(), 1 - share])
            classes = 2
        elif target.is_floating_point():
            shares = target.movedim(min(1, x.ndim - 1), 0).reshape(classes, -1).float().mean(1)
        else:
            target = target[(target >= 0) & (target < classes)]
            shares = target.bincount() / max(len(target), 1)
        if kwargs.get("reduction") == "sum":
            value /= max(target.numel(), 1)
        self._add_fit(value, float(torch.special.entr(shares).sum()))
        even = math.log(max(classes, 2))
        if value > 3 * even + 2 and name != "binary_cross_entropy":
            evidence = (
                f"The loss is {value:.3g}, where equal logits would give {even:.3g}: the "
                f"predictions are confident and wrong. The logits' deviation is {x.std():.3g}."
            )
            finding = Finding(
                "huge_logits", LOSS, "warning", value, evidence, remedies.SMALLER_HEAD
            )
            self._findings.setdefault(finding.kind, finding)

    def _add_fit(self, loss: float, guess: float) -> None:
        for name, value in (("loss", loss), ("guess", guess)):
            self._fit[name] = self._fit.get(name, 0) + value

    def _add(
        self,
        ending: Ending | None,
        severity: Severity,
        evidence: str,
        remedy: str,
        value: float = math.nan,
    ) -> None:
        site = LOSS if ending is None else ending.site
        self._findings.setdefault(
            site, Finding("output_activation", site, severity, value, evidence, remedy)
        )
