"""The rules that turn the layers' statistics into findings."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import nn

from nonlin.health import gradients, remedies, softmaxes
from nonlin.health.findings import MODEL, SEVERITIES, Finding, Kind, Severity, Thresholds
from nonlin.health.layer import Layer
from nonlin.health.origins import Role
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
_FATAL = ("non_finite", "dead_units", "collapse")
# These keep a network from starting to learn, and are harmless once it has learned.
_HARMLESS_ONCE_LEARNED = ("input_scale", "exploding", "saturation", "vanishing_gradient")


def find_problems(
    model: nn.Module, layers: Sequence[Layer], record: Record, thresholds: Thresholds
) -> list[Finding]:
    """The findings, most severe first. Within a severity, causes come before their effects."""
    rules = _Rules(layers, record, thresholds)
    found = [
        *rules.unused(),
        *rules.growth(),
        *rules.dead_units(),
        *rules.saturation(),
        *rules.gradient(),
        *rules.collapse(),
    ]
    # A wrong input scale is as severe as its effects.
    severity = _severity(any(finding.severity == "error" for finding in found))
    scale = [replace(finding, severity=severity) for finding in rules.input_scale()]
    learned = has_learned(record.losses)
    found = [*rules.non_finite(), *_evaluation_mode(model, severity), *scale, *found]
    found += softmaxes.findings(record.softmaxes, thresholds, bool(learned))
    # A wrong output activation is a cause, but huge logits are an effect of earlier layers.
    of_outputs = record.findings.values()
    causes = [each for each in of_outputs if each.kind != "huge_logits"]
    # A gradient of zero may be the effect of another error, a perfect fit or few samples.
    is_explained = learned or any(each.severity == "error" for each in (*causes, *found))
    has_data = not layers or any(each.enough_data for each in layers)
    stopped = gradients.findings(record.flow)
    if is_explained or not has_data:
        stopped.pop(None, None)
    found = [
        *causes,
        *stopped.values(),
        *found,
        *[each for each in of_outputs if each not in causes],
    ]
    if found and (learned or look_trained(model.parameters())):
        is_fatal = any(f.severity == "error" and f.kind in _FATAL for f in found)
        # On a noisy task, a loss slightly below a constant prediction's may be the best possible.
        keeps_weights = not is_fatal if learned is None else bool(has_learned(record.losses, 0.97))
        may_be_perfect = keeps_weights and learned is None
        found = [
            _as_info(each)
            if (learned and each.kind in _HARMLESS_ONCE_LEARNED)
            or (may_be_perfect and _is_sign_of_perfect_fit(each, layers, stopped.get(None)))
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


def _is_sign_of_perfect_fit(
    finding: Finding, layers: Sequence[Layer], zero_gradient: Finding | None
) -> bool:
    """A network that makes no mistake has a saturated output, and may get no gradient at all."""
    outputs = [each.name for each in layers if Role.HIDDEN not in each.site.roles]
    is_zero = finding is zero_gradient and finding.value == 1
    return is_zero or (finding.kind == "saturation" and finding.layer in outputs)


def _as_info(finding: Finding) -> Finding:
    if finding.severity == "info":
        return finding
    evidence = f"{finding.evidence} That is common in a network that has learned."
    return replace(finding, severity="info", evidence=evidence)


def _after_training(finding: Finding, layers: Sequence[Layer], keeps_weights: bool) -> Finding:
    """Adapt a remedy that erases weights to a trained model, which needs a lower learning rate."""
    if not finding.erases_weights:
        return finding
    if not keeps_weights:
        return remedies.with_lower_lr(finding)
    is_relu = any(each.name == finding.layer and each.activation == "relu" for each in layers)
    remedy = remedies.LEAK if finding.kind == "dead_units" and is_relu else remedies.KEEP
    return replace(finding, remedy=remedy, erases_weights=False, lowers_lr=True)


class _Rules:
    def __init__(self, layers: Sequence[Layer], record: Record, thresholds: Thresholds) -> None:
        self.all, self.record, self.thresholds = layers, record, thresholds
        self.layers = [
            each for each in layers if each.enough_data and math.isfinite(each.input_rms)
        ]
        # Gates and a bounded output are off the signal's main path, and have scales of their own.
        self.main_path = [each for each in self.layers if not _is_off_path(each)] or self.layers

    @functools.cached_property
    def _init_remedy(self) -> str:
        inner = [each for each in self.all if not _is_off_path(each)]
        return remedies.reinitialise(inner, self.all)

    def _needs_init(
        self, kind: Kind, layer: str, severity: Severity, value: float, evidence: str
    ) -> Finding:
        """A finding whose remedy is to reinitialise the model."""
        remedy = self._init_remedy
        return Finding(kind, layer, severity, value, evidence, remedy, erases_weights=True)

    def non_finite(self) -> Iterator[Finding]:
        flow = self.record.flow
        names = [each.name for each in self.all if each.site.sums["non-finite gradients"]]
        if self.record.non_finite is not None:
            layer, cause = self.record.non_finite
            overflows = any(each.input_rms > 1e15 for each in self.layers)
            layer, evidence = layer or MODEL, _NON_FINITE[cause]
            if cause == "weights" or (cause == "arithmetic" and overflows):
                yield self._needs_init("non_finite", layer, "error", math.nan, evidence)
            else:
                remedy = remedies.CLEAN_DATA if cause == "input" else remedies.TRACE
                yield Finding("non_finite", layer, "error", math.nan, evidence, remedy)
        elif (first := names[-1] if names else flow.non_finite) and not flow.has_float16:
            evidence = "In backward, NaN or infinity first reaches this layer."
            yield Finding("non_finite", first, "error", math.nan, evidence, remedies.TRACE)

    def unused(self) -> Iterator[Finding]:
        for each in self.all:
            if Role.UNUSED in each.site.roles and each.gradient_norm is None:
                evidence = "Its result is never used, so the next layer gets its input."
                yield Finding(
                    "unused_activation", each.name, "warning", math.nan, evidence, remedies.ASSIGN
                )

    def input_scale(self) -> Iterator[Finding]:
        if not self.layers or self.layers[0] is not self.all[0]:
            return
        first, data, limit = self.layers[0], self.record.data, self.thresholds.input_scale
        mean = data["sum"] / (data["count"] or math.nan)
        size = math.sqrt(data["squares"] / (data["count"] or math.nan))
        deviation = math.sqrt(max(size**2 - mean**2, 0))
        # Large or small data does no harm if it is rescaled before the first activation.
        is_large = size > limit and first.input_rms > limit / 2
        is_small = size * limit < 0.1 and _variation(first) * limit < 0.2
        if (is_large or is_small) and deviation > 0:
            evidence = f"The model's input has mean {mean:.3g} and std {deviation:.3g}."
            remedy = remedies.standardise(mean, deviation)
            yield Finding("input_scale", first.name, "warning", size, evidence, remedy)
        elif size > 0 and first.input_rms > 5 * limit:
            evidence = f"The first activation's inputs have an RMS of {first.input_rms:.3g}."
            yield self._needs_init("input_scale", first.name, "warning", first.input_rms, evidence)

    def growth(self) -> Iterator[Finding]:
        if not self.main_path:
            return
        # The floor keeps a small first layer from making an ordinary later one look large.
        start = max(self.main_path[0].input_rms, 0.3)
        growth = max(each.input_rms for each in self.main_path) / start
        if growth > (limit := self.thresholds.exploding):
            layer = next(each for each in self.main_path if each.input_rms / start > limit)
            evidence = (
                f"The input RMS grows from {self.main_path[0].input_rms:.3g} at the first "
                f"activation to {growth * start:.3g}."
            )
            severity = _severity(growth > 100 * limit)
            yield self._needs_init("exploding", layer.name, severity, growth, evidence)

    def dead_units(self) -> Iterator[Finding]:
        for each in self.layers:
            if each.dead is not None and each.dead > self.thresholds.dead_units:
                evidence = (
                    f"{each.silent:.0%} of {each.units:,} units are silent on {each.samples:,} "
                    f"samples, and {each.dead:.0%} appear to be dead."
                )
                severity = _severity(each.dead > _ALL_DEAD)
                yield self._needs_init("dead_units", each.name, severity, each.dead, evidence)

    def saturation(self) -> Iterator[Finding]:
        bounded = [each for each in self.all if each.saturation is not None]
        for each in self.layers:
            if each.saturation is None or each.saturation <= self.thresholds.saturation:
                continue
            evidence = (
                f"At {each.saturation:.0%} of its inputs the derivative is under a tenth of its "
                "maximum."
            )
            is_total = each.saturation > _ALL_SATURATED
            is_head = len(self.all) > 2 and bounded == [self.all[-1]]
            severity = _severity(is_total)
            if Role.RECURRENT in each.site.roles:
                if self._is_stuck(each):
                    yield Finding(
                        "saturation",
                        each.name,
                        severity,
                        each.saturation,
                        evidence,
                        remedies.RECURRENT,
                        erases_weights=True,
                    )
                    continue
                severity, evidence = "info", f"{evidence} That is normal for a memory gate."
            elif Role.HIDDEN not in each.site.roles and len(self.all) > 1 and not is_total:
                severity, evidence = "info", f"{evidence} That is normal for a confident output."
            elif (Role.GATE in each.site.roles or is_head) and not is_total:
                severity, evidence = "info", f"{evidence} That is common in a trained gate or head."
            elif Role.HIDDEN not in each.site.roles:
                severity = "warning"
            yield self._needs_init("saturation", each.name, severity, each.saturation, evidence)

    def _is_stuck(self, gate: Layer) -> bool:
        """Whether a saturated recurrent gate is a fault: it is closed, or most gates saturate."""
        shares = [
            e.saturation for e in self.all if e.module == gate.module and e.saturation is not None
        ]
        remembers = gate.input_mean > 0 and gate.activation == "sigmoid"
        is_shut = (gate.saturation or 0) > _ALL_DEAD and not remembers
        return is_shut or sum(shares) / len(shares) > self.thresholds.saturation

    def gradient(self) -> Iterator[Finding]:
        # An exact zero is a branch that starts switched off, or the effect of a dead layer.
        layers = [each for each in self.main_path if each.gradient_norm]
        logs = [math.log(each.gradient_norm or 1) for each in layers]
        steps = [earlier - later for earlier, later in itertools.pairwise(logs)]
        if not steps:
            return
        total = sum(steps)
        ratio = math.exp(min(total, 700))
        if self.thresholds.vanishing_gradient <= ratio <= self.thresholds.exploding_gradient:
            return
        evidence = f"The gradient here is {ratio:.2g} times that at layer {layers[-1].name}."
        severity = _severity(abs(total) > math.log(1e6))
        # A layer scale or a small head changes the gradient once, and optimisers adapt to that.
        if total and max(step / total for step in steps) > 0.75:
            severity, evidence = "info", f"{evidence} Most of that is from a single layer."
        if ratio < self.thresholds.vanishing_gradient:
            yield self._needs_init("vanishing_gradient", layers[0].name, severity, ratio, evidence)
        elif all(Role.NORMALISED in each.site.roles for each in layers):
            # After a norm the weights' scale has no effect, so only a smoother activation helps.
            remedy = remedies.swap(layers[0].activation, "softplus", self.main_path, self.all)
            yield Finding("exploding", layers[0].name, severity, ratio, evidence, remedy)
        else:
            yield self._needs_init("exploding", layers[0].name, severity, ratio, evidence)

    def collapse(self) -> Iterator[Finding]:
        def is_constant(layer: Layer) -> bool:
            return layer.spread is not None and layer.spread < self.thresholds.collapse

        # It must last to the final layer, since a side branch can be constant by design.
        if constant := list(itertools.takewhile(is_constant, reversed(self.main_path))):
            spread = constant[0].spread or 0.0
            evidence = (
                "From this layer on, all samples give nearly the same output: they end up "
                f"differing by {spread:.2g} of its RMS."
            )
            severity = _severity(spread < self.thresholds.collapse / 100)
            yield self._needs_init("collapse", constant[-1].name, severity, spread, evidence)
        elif self.main_path and all(_has_equal_units(each) for each in self.main_path):
            evidence = "All units have the same value, as after a constant initialisation."
            yield self._needs_init("collapse", self.main_path[0].name, "error", 0.0, evidence)


def _severity(is_error: bool) -> Severity:
    return "error" if is_error else "warning"


def _is_off_path(layer: Layer) -> bool:
    roles = layer.site.roles
    return layer.site.curve.shape.squashes and (Role.GATE in roles or Role.HIDDEN not in roles)


def _variation(layer: Layer) -> float:
    """The standard deviation of the outputs across samples."""
    return (layer.spread or 0) * layer.output_rms


def _has_equal_units(layer: Layer) -> bool:
    return layer.units > 1 and not layer.site.sums["units differ"]
