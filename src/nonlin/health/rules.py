"""From the layers' statistics to findings."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import nn

from nonlin.health import gradients, remedies, softmaxes
from nonlin.health.findings import SEVERITIES, Finding, Severity, Thresholds
from nonlin.health.layer import Layer
from nonlin.health.progress import has_learned, look_trained, new_norms_in_evaluation
from nonlin.health.record import Record

_NON_FINITE = {
    "input": "The model's input holds NaN or infinity, and this layer is the first to pass it on.",
    "weights": "This layer's weights or buffers hold NaN or infinity.",
    "arithmetic": "NaN or infinity first appears in this layer's output.",
}
# Beyond these shares a layer has stopped working.
_ALL_DEAD, _ALL_SATURATED = 0.9, 0.97
# With an error of one of these kinds, a network computes nothing of use.
_RUINING = ("non_finite", "dead_units", "collapse")
# These keep a network from beginning to learn, and are of no account once it has.
_OVERCOME = ("input_scale", "exploding", "saturation", "vanishing_gradient")


def judge(
    model: nn.Module, layers: Sequence[Layer], record: Record, limits: Thresholds
) -> list[Finding]:
    """The gravest first, and among equals causes before their effects."""
    rules = _Rules(layers, record, limits)
    found = [
        *rules.unused(),
        *rules.growth(),
        *rules.dead_units(),
        *rules.saturation(),
        *rules.gradient(),
        *rules.collapse(),
    ]
    # A wrong scale of input is as grave as what it leads to.
    severity = _severity(any(finding.severity == "error" for finding in found))
    scale = [replace(finding, severity=severity) for finding in rules.input_scale()]
    learned = has_learned(record.fit)
    found = [*rules.non_finite(), *_evaluation_mode(model, severity), *scale, *found]
    found += softmaxes.judge(record.softmaxes, limits, bool(learned))
    # A wrong ending comes before what it leads to, but huge logits have their cause further in.
    endings = record.findings.values()
    causes = [each for each in endings if each.kind != "huge_logits"]
    # A gradient of zero may be the effect of another error, a perfect fit or few samples.
    is_explained = learned or any(each.severity == "error" for each in (*causes, *found))
    has_data = not layers or any(each.enough_data for each in layers)
    stopped = list(gradients.judge(record.flow, has_data and not is_explained))
    found = [*causes, *stopped, *found, *[each for each in endings if each not in causes]]
    if found and (learned or look_trained(model.parameters())):
        is_ruined = any(f.severity == "error" and f.kind in _RUINING for f in found)
        # On a noisy task, even a little below a constant's loss may be all that there is to gain.
        keeps_weights = not is_ruined if learned is None else bool(has_learned(record.fit, 0.97))
        may_be_perfect = keeps_weights and learned is None
        found = [
            _noted(each)
            if (learned and each.kind in _OVERCOME)
            or (may_be_perfect and _fits_perfection(each, layers))
            else each
            for each in found
        ]
        found = [_after_training(each, layers, keeps_weights) for each in found]
    return sorted(found, key=lambda finding: -SEVERITIES.index(finding.severity))


def _evaluation_mode(model: nn.Module, severity: Severity) -> Iterator[Finding]:
    if norms := new_norms_in_evaluation(model):
        evidence = (
            "This BatchNorm is in evaluation mode, but has never gathered statistics, so it does "
            "not normalise."
        )
        yield Finding("evaluation_mode", norms[0], severity, len(norms), evidence, remedies.TRAIN)


def _fits_perfection(finding: Finding, layers: Sequence[Layer]) -> bool:
    """A network that makes no mistake has a saturated output, and may get no gradient at all."""
    outputs = [each.name for each in layers if "inner" not in each.site.roles]
    is_zero = finding.remedy == remedies.restore_gradient(None, False) and finding.value == 1
    return is_zero or (finding.kind == "saturation" and finding.layer in outputs)


def _noted(finding: Finding) -> Finding:
    if finding.severity == "info":
        return finding
    evidence = f"{finding.evidence} A network that has learned may well show that."
    return replace(finding, severity="info", evidence=evidence)


def _after_training(finding: Finding, layers: Sequence[Layer], keeps_weights: bool) -> Finding:
    """What training has done calls for a lower learning rate, and what it has gained is kept."""
    if "# erases" not in finding.remedy:
        return finding
    if not keeps_weights:
        return replace(finding, remedy=f"{finding.remedy}; then {remedies.SLOWER}")
    is_relu = any(each.name == finding.layer and each.activation == "relu" for each in layers)
    leaks = finding.kind == "dead_units" and is_relu
    return replace(finding, remedy=remedies.LEAK if leaks else remedies.KEEP)


class _Rules:
    def __init__(self, layers: Sequence[Layer], record: Record, limits: Thresholds) -> None:
        self.all, self.record, self.limits = layers, record, limits
        self.layers = [
            each for each in layers if each.enough_data and math.isfinite(each.input_rms)
        ]
        # Gates and a squashed output lie beside the signal's path, and have scales of their own.
        self.trunk = [each for each in self.layers if not _is_aside(each)] or self.layers

    @functools.cached_property
    def remedy(self) -> str:
        inner = [each for each in self.all if not _is_aside(each)]
        return remedies.fresh_start(inner, self.all)

    def non_finite(self) -> Iterator[Finding]:
        flow = self.record.flow
        broken = [each.name for each in self.all if each.site.sums["non-finite gradients"]]
        if self.record.non_finite is not None:
            layer, cause = self.record.non_finite
            overflows = any(each.input_rms > 1e15 for each in self.layers)
            remedy = self.remedy if cause == "weights" or overflows else remedies.TRACE
            remedy = remedies.CLEAN_DATA if cause == "input" else remedy
            layer = layer or "(the model)"
            yield Finding("non_finite", layer, "error", math.nan, _NON_FINITE[cause], remedy)
        elif (first := broken[-1] if broken else flow.non_finite) and not flow.has_float16:
            evidence = "In backward, NaN or infinity first reaches this layer."
            yield Finding("non_finite", first, "error", math.nan, evidence, remedies.TRACE)

    def unused(self) -> Iterator[Finding]:
        for each in self.all:
            if "unused" in each.site.roles and each.gradient_norm is None:
                evidence = "Its result is never used, so the next layer gets its input."
                yield Finding(
                    "unused_activation", each.name, "warning", math.nan, evidence, remedies.ASSIGN
                )

    def input_scale(self) -> Iterator[Finding]:
        if not self.layers or self.layers[0] is not self.all[0]:
            return
        first, data, limit = self.layers[0], self.record.data, self.limits.input_scale
        mean = data["sum"] / (data["count"] or math.nan)
        size = math.sqrt(data["squares"] / (data["count"] or math.nan))
        deviation = math.sqrt(max(size**2 - mean**2, 0))
        # Large or small data does no harm if it is rescaled before the first activation.
        is_large = size > limit and first.input_rms > limit / 2
        is_small = size * limit < 0.1 and _variation(first) * limit < 0.2
        if (is_large or is_small) and deviation > 0:
            evidence = f"The model's input has mean {mean:.3g} and deviation {deviation:.3g}."
            remedy = remedies.standardise(mean, deviation)
            yield Finding("input_scale", first.name, "warning", size, evidence, remedy)
        elif size > 0 and first.input_rms > 5 * limit:
            evidence = f"The first activation's inputs have a size of {first.input_rms:.3g}."
            yield Finding(
                "input_scale", first.name, "warning", first.input_rms, evidence, self.remedy
            )

    def growth(self) -> Iterator[Finding]:
        if not self.trunk:
            return
        # A small first layer is no reason to call an ordinary later one large.
        start = max(self.trunk[0].input_rms, 0.3)
        growth = max(each.input_rms for each in self.trunk) / start
        if growth > (limit := self.limits.exploding):
            layer = next(each for each in self.trunk if each.input_rms / start > limit)
            evidence = (
                f"The signal's size grows from {self.trunk[0].input_rms:.3g} at the first "
                f"activation to {growth * start:.3g}."
            )
            severity = _severity(growth > 100 * limit)
            yield Finding("exploding", layer.name, severity, growth, evidence, self.remedy)

    def dead_units(self) -> Iterator[Finding]:
        for each in self.layers:
            if each.dead is not None and each.dead > self.limits.dead_units:
                evidence = (
                    f"{each.silent:.0%} of {each.units:,} units are silent on {each.samples:,} "
                    f"samples, and {each.dead:.0%} show no sign of waking."
                )
                severity = _severity(each.dead > _ALL_DEAD)
                yield Finding("dead_units", each.name, severity, each.dead, evidence, self.remedy)

    def saturation(self) -> Iterator[Finding]:
        bounded = [each for each in self.all if each.saturation is not None]
        for each in self.layers:
            if each.saturation is None or each.saturation <= self.limits.saturation:
                continue
            evidence = (
                f"At {each.saturation:.0%} of its inputs the slope is under a tenth of its peak."
            )
            is_total = each.saturation > _ALL_SATURATED
            is_head = len(self.all) > 2 and bounded == [self.all[-1]]
            severity = _severity(is_total)
            if "recurrent" in each.site.roles:
                if self._is_stuck(each):
                    yield Finding(
                        "saturation",
                        each.name,
                        severity,
                        each.saturation,
                        evidence,
                        remedies.RECURRENT,
                    )
                    continue
                severity, evidence = "info", f"{evidence} A gate that holds its state does that."
            elif "inner" not in each.site.roles and len(self.all) > 1 and not is_total:
                severity, evidence = "info", f"{evidence} A confident output does that."
            elif ("gate" in each.site.roles or is_head) and not is_total:
                severity, evidence = "info", f"{evidence} A trained gate or head often does that."
            elif "inner" not in each.site.roles:
                severity = "warning"
            yield Finding("saturation", each.name, severity, each.saturation, evidence, self.remedy)

    def _is_stuck(self, gate: Layer) -> bool:
        """One of a recurrent layer's gates may be saturated, if the others work or it remembers."""
        shares = [
            e.saturation for e in self.all if e.module == gate.module and e.saturation is not None
        ]
        remembers = gate.input_mean > 0 and gate.activation == "sigmoid"
        is_shut = (gate.saturation or 0) > _ALL_DEAD and not remembers
        return is_shut or sum(shares) / len(shares) > self.limits.saturation

    def gradient(self) -> Iterator[Finding]:
        # An exact zero is a branch that starts switched off, or the effect of a dead layer.
        layers = [each for each in self.trunk if each.gradient_norm]
        logs = [math.log(each.gradient_norm or 1) for each in layers]
        steps = [earlier - later for earlier, later in itertools.pairwise(logs)]
        if not steps:
            return
        total = sum(steps)
        ratio = math.exp(min(total, 700))
        if self.limits.vanishing_gradient <= ratio <= self.limits.exploding_gradient:
            return
        evidence = f"The gradient here is {ratio:.2g} times that at layer {layers[-1].name}."
        severity = _severity(abs(total) > math.log(1e6))
        # A layer scale or a small head changes the gradient once, and optimisers adapt to that.
        if total and max(step / total for step in steps) > 0.75:
            severity, evidence = "info", f"{evidence} Most of that is one step, not depth."
        if ratio < self.limits.vanishing_gradient:
            yield Finding(
                "vanishing_gradient", layers[0].name, severity, ratio, evidence, self.remedy
            )
            return
        remedy = self.remedy
        if all("normalised" in each.site.roles for each in layers):
            # Behind norms the weights' scale is of no account: only a gentler curve helps.
            remedy = remedies.replace(layers[0].activation, "softplus", self.trunk, self.all)
        yield Finding("exploding", layers[0].name, severity, ratio, evidence, remedy)

    def collapse(self) -> Iterator[Finding]:
        def is_constant(layer: Layer) -> bool:
            return layer.spread is not None and layer.spread < self.limits.collapse

        # Only if it lasts to the end: a side branch may well be constant.
        if constant := list(itertools.takewhile(is_constant, reversed(self.trunk))):
            spread = constant[0].spread or 0.0
            evidence = (
                "From here on all samples look alike: at the end they differ by "
                f"{spread:.2g} of the signal's size."
            )
            severity = _severity(spread < self.limits.collapse / 100)
            yield Finding("collapse", constant[-1].name, severity, spread, evidence, self.remedy)
        elif self.trunk and all(_has_equal_units(each) for each in self.trunk):
            evidence = "All units compute the same, as they do after a constant initialisation."
            yield Finding("collapse", self.trunk[0].name, "error", 0.0, evidence, self.remedy)


def _severity(is_grave: bool) -> Severity:
    return "error" if is_grave else "warning"


def _is_aside(layer: Layer) -> bool:
    roles = layer.site.roles
    return layer.site.curve.shape.squashes and ("gate" in roles or "inner" not in roles)


def _variation(layer: Layer) -> float:
    """The deviation of the outputs across samples."""
    return (layer.spread or 0) * layer.output_rms


def _has_equal_units(layer: Layer) -> bool:
    return layer.units > 1 and not layer.site.sums["unlike units"]
