"""Whether a model's last activation suits its loss and its targets."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from nonlin.health import remedies
from nonlin.health.curve import Curve
from nonlin.health.findings import Finding, Severity
from nonlin.health.progress import fit_of
from nonlin.models.mode import tensors_in

LOSS = "(the loss)"
# These keep a tensor's values, or all but a few.
_KEEPING = frozenset(
    "view reshape flatten squeeze unsqueeze transpose permute contiguous getitem clone to float "  # noqa: SIM905
    "double dropout".split()
)
_AVERAGING = re.compile(r"mean|amax|stack|cat|.*_pool\dd")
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
    # Asked for once the pass is over, when it is known how often a module has run.
    remedy: Callable[[], str]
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
        given = tensors_in([*args[:2], *[kwargs[k] for k in ("input", "target") if k in kwargs]])
        if not given or not isinstance(result, Tensor):
            return
        ending = self.endings.get(given[0])
        if ending is not None and _keeps(name, ending, [*map(self.endings.get, given[1:])]):
            self.endings[result] = ending
        elif ending is not None and ending.curve is None and name == "log":
            self.endings[result] = ending._replace(activation="log_softmax")
        elif name in _LOSSES and len(given) == 2 and given[1].numel():
            x, target = sorted(given, key=lambda each: not each.requires_grad)
            if name.endswith("sub") and not (in_loss and x.requires_grad != target.requires_grad):
                return
            self.predicts(x)
            self._check_loss(name, x.detach(), self.endings.get(x), target.detach())
            self._note_fit(name, x.detach(), target.detach(), kwargs.get("ignore_index", -100))

    def predicts(self, tensor: Tensor) -> None:
        """The tensor is the model's output, or a loss takes it."""
        ending = self.endings.get(tensor)
        if ending is None or ending.curve is not None:
            return
        self.predicting.add(ending.site)
        is_matrix = len(ending.shape) == 2
        if is_matrix and ending.shape[ending.dim] == 1:
            evidence = f"A {ending.activation} over one class is constant, whatever its input."
            self._add(ending, "error", evidence, remedies.ONE_CLASS)
        elif ending.dim == 0 and (is_matrix or (ending.shape[1:] and "log" in ending.activation)):
            evidence = f"The {ending.activation} runs over the samples of a batch, not the classes."
            self._add(ending, "warning", evidence, remedies.CLASS_DIMENSION)
        elif is_matrix and ending.earlier is not None:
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
                self._add(ending, "warning", evidence, ending.remedy(), share)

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
        self._add(ending, "warning", evidence, ending.remedy())

    def _note_fit(self, name: str, x: Tensor, target: Tensor, ignore_index: int) -> None:
        if (fit := fit_of(name, x, target, ignore_index)) is None:
            return
        self._fit |= {key: self._fit.get(key, 0) + getattr(fit, key) for key in ("loss", "guess")}
        if fit.even is not None and fit.loss > 3 * fit.even + 2:
            evidence = (
                f"The loss is {fit.loss:.3g}, where equal logits would give {fit.even:.3g}: the "
                f"predictions are confident and wrong. The logits' deviation is {x.std():.3g}."
            )
            remedy = remedies.SMALLER_HEAD
            finding = Finding("huge_logits", LOSS, "warning", fit.loss, evidence, remedy)
            self._findings.setdefault(finding.kind, finding)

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


def _keeps(name: str, ending: Ending, others: list[Ending | None]) -> bool:
    """Whether this call's result is still within the ending's range, or close to it."""
    if name in _KEEPING or (ending.curve is None and name in ("add", "clamp", "truediv", "div")):
        return True
    # Some networks pool a ReLU's maps into their logits, and learn well.
    is_bounded = ending.curve is None or ending.curve.shape.squashes
    return bool(_AVERAGING.fullmatch(name)) and None not in others and is_bounded
