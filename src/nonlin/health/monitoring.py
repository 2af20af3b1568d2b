"""`monitor`: the diagnosis from inside a training loop."""

import math
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, distributed, nn

from nonlin.health import remedies
from nonlin.health.findings import MODEL, Finding, Thresholds
from nonlin.health.record import Record
from nonlin.health.report import NOT_ENOUGH_DATA, Diagnosis
from nonlin.health.walker import Hook
from nonlin.health.watcher import Watcher, has_nan_or_inf
from nonlin.internals import queue_callback, transforms_are_active
from nonlin.models.acceleration import require_module
from nonlin.workloads.runner import float_tensors, loss_of

# Gets a name, a value and the step, as TensorBoard's `add_scalar` does.
type Log = Callable[[str, float, int], object]

EVERY = 200
_SCALARS = (
    *("input_mean", "input_std", "firing_rate", "silent", "dead", "dormant", "saturation"),
    *("output_rms", "gradient_norm"),
)
# A layer is dying when its dead share is this far above its lowest value so far.
_RISE = 0.1
# A history that reaches this many points drops every other one.
_MAX_POINTS = 256


class HealthWarning(UserWarning):
    """A monitored model has a new finding."""


class Monitor:
    """Watches a model until `close`, or the end of a `with` block. `monitor` makes one."""

    def __init__(
        self, model: nn.Module, every: int, log: Log | None, thresholds: Thresholds, all_ranks: bool
    ) -> None:
        # How many steps have begun. The first is step 0.
        self.steps = 0
        # Each finding as it was first seen, with its step.
        self.findings: list[Finding] = []
        # For each layer whose units are dying, the checked step at which that first showed.
        self.dying_since: dict[str, int] = {}
        self._every, self._log, self._thresholds, self._all_ranks = (
            every,
            log,
            thresholds,
            all_ranks,
        )
        self._watcher = Watcher(model)
        self._report = Diagnosis.of(model, Record(), thresholds)
        self._history: dict[str, dict[str, list[tuple[int, float]]]] = {}
        # The largest output of each unchecked step. It stays a tensor, to avoid a device sync.
        self._max_outputs: list[tuple[int, Tensor]] = []
        self._is_step = False
        self._fewest_dead: dict[str, float] = {}
        # Holds the hooks of the check in progress.
        self._check: ExitStack | None = None
        self._checked_step = 0
        # `_is_queued`: `_after_backward` is scheduled. `_is_due`: the next step is to be checked.
        self._is_in_forward = self._is_queued = self._is_due = False
        self._handles = [
            model.register_forward_pre_hook(Hook(self._pre_hook), with_kwargs=True),
            model.register_forward_hook(Hook(self._post_hook), always_call=True),
        ]

    def report(self) -> Diagnosis:
        """The diagnosis of the latest checked step, with any NaN or infinity since."""
        self._check_outputs()
        return self._report

    def close(self) -> None:
        """Remove the hooks, and check the outputs and weights for NaN and infinity."""
        self._end_check()
        handles, self._handles = self._handles, []
        for handle in handles:
            handle.remove()
        if handles and self.steps:
            self._check_outputs()
            for name, weight in self._watcher.model.named_parameters():
                if has_nan_or_inf(weight):
                    evidence = "After the last step, this weight holds NaN or infinity."
                    self._add_non_finite(name, evidence, self.steps - 1)
                    break

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _pre_hook(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling():
            torch.compiler.disable(self._begin_step)(model, args, kwargs, is_compiled=True)
        else:
            self._begin_step(model, args, kwargs, is_compiled=False)

    def _begin_step(
        self, model: nn.Module, args: Any, kwargs: dict[str, Any], is_compiled: bool
    ) -> None:
        if self._is_in_forward:  # The previous forward was interrupted.
            self._end_check()
        if not model.training or not torch.is_grad_enabled() or model is not self._watcher.model:
            return
        if transforms_are_active():  # Tensors under torch.func cannot be read.
            return
        step, self.steps = self.steps, self.steps + 1
        self._is_step = True
        is_early = step < self._every and step.bit_count() == 1
        if step % self._every and not (is_early or self._is_due):
            return
        self._check_outputs()
        if (
            self._check is not None and not self._is_due
        ):  # The last check has seen no backward pass.
            self._make_report()
        self._end_check()
        self._check, self._checked_step = ExitStack(), step
        if is_compiled:  # It is too late to leave compiled code, so the next step is checked.
            self._check.enter_context(torch.compiler.set_stance("force_eager"))
            self._is_due = True
            return
        self._watcher.paths = {module: path for path, module in model.named_modules()}
        self._check.enter_context(self._watcher.hooked(model))
        self._is_in_forward = True
        self._watcher.begin(model, args, kwargs)

    def _post_hook(self, model: nn.Module, args: Any, output: Any) -> None:
        if torch.compiler.is_compiling():
            torch.compiler.disable(self._record_max_output)(output)
            return
        if not self._is_in_forward:
            self._record_max_output(output)
            return
        self._is_step = False
        self._is_in_forward = False
        if output is None:  # The forward raised an exception.
            self._end_check()
            return
        self._watcher.end(model, output)
        outputs = [each for each in float_tensors(output) if each.grad_fn is not None]
        for each in outputs:
            each.register_hook(self._on_backward)
        if not outputs:
            self._make_report()

    def _record_max_output(self, output: Any) -> None:
        is_step, self._is_step = self._is_step, False
        # The type check skips logits that `accelerate` has deferred, so they are not computed.
        for each in (loss_of(output) or list(float_tensors(output)))[:1] if is_step else ():
            if type(each) is Tensor and each.layout == torch.strided and not each.is_nested:
                self._max_outputs.append((self.steps - 1, each.detach().amax()))

    def _check_outputs(self) -> None:
        maxima, self._max_outputs = self._max_outputs, []
        values = torch.stack([maximum.float() for _, maximum in maxima]).tolist() if maxima else []
        steps = [
            step for (step, _), value in zip(maxima, values, strict=True) if not value < math.inf
        ]
        if steps:
            evidence = f"The model's output held NaN or infinity in {len(steps):,} unchecked steps."
            self._add_non_finite(MODEL, evidence, steps[0])

    def _add_non_finite(self, layer: str, evidence: str, step: int) -> None:
        if all(each.kind != "non_finite" for each in self._report.findings):
            finding = Finding("non_finite", layer, "error", math.nan, evidence, remedies.ROLL_BACK)
            findings = [*self._with_steps([finding], step), *self._report.findings]
            self._report = replace(self._report, findings=findings)

    def _on_backward(self, gradient: Tensor) -> None:
        if self._check is not None and not (self._is_queued or self._is_due):
            self._is_queued = True
            queue_callback(self._after_backward)

    def _after_backward(self) -> None:
        self._watcher.gradients.finish()
        self._make_report()

    def _end_check(self) -> None:
        if self._check is not None:
            self._check.close()
        self._check = None
        self._is_in_forward = self._is_queued = self._is_due = False

    def _make_report(self) -> None:
        self._end_check()
        step = self._checked_step
        report = Diagnosis.of(self._watcher.model, self._gathered(), self._thresholds)
        # Small batches add up over several checks.
        if report.verdict != NOT_ENOUGH_DATA:
            self._watcher.record = Record()
        self._note_dying(report, step)
        findings = self._with_steps(report.findings, step)
        if all(each.kind != "non_finite" for each in findings):  # Keep one from between checks.
            findings[:0] = [
                e
                for e in self._report.findings
                if e.kind == "non_finite" and (e.step or 0) > (self._report.step or 0)
            ]
        for layer in report.layers:
            for name in _SCALARS:
                if (value := getattr(layer, name)) is not None:
                    self._add_point(name, layer.name, step, value)
        self._report = replace(report, findings=findings, step=step, history=self._history)

    def _add_point(self, name: str, layer: str, step: int, value: float) -> None:
        points = self._history.setdefault(name, {}).setdefault(layer, [])
        points[:] = [*points[:: 1 + (len(points) >= _MAX_POINTS)], (step, value)]
        if self._log is not None:
            self._log(f"{name}/{layer}", value, step)

    def _gathered(self) -> Record:
        """The record, merged over all ranks if there is a process group."""
        own = self._watcher.record
        if not (self._all_ranks and distributed.is_available() and distributed.is_initialized()):
            return own
        for site in own.sites.values():
            site.flush()
        records: list[Any] = [None] * distributed.get_world_size()
        distributed.all_gather_object(records, own)
        total = Record()
        for record in records:
            total.merge(record)
        return total

    def _note_dying(self, report: Diagnosis, step: int) -> None:
        for layer in report.layers:
            if layer.enough_data and layer.dead is not None:
                fewest = min(self._fewest_dead.get(layer.name, 1.0), layer.dead)
                self._fewest_dead[layer.name] = fewest
                if layer.dead > fewest + _RISE:
                    self.dying_since.setdefault(layer.name, step)
                else:
                    self.dying_since.pop(layer.name, None)

    def _with_steps(self, findings: list[Finding], step: int) -> list[Finding]:
        """The findings, each with the step at which it first showed. New ones give a warning."""
        known = {(each.kind, each.layer): each for each in self.findings}
        result, announced = [], set()
        for finding in findings:
            if earlier := known.get((finding.kind, finding.layer)):
                result.append(replace(finding, step=earlier.step))
                continue
            finding = replace(finding, step=step)
            if finding.kind == "dead_units" and finding.layer in self.dying_since:
                finding = replace(finding, step=self.dying_since[finding.layer])
                finding = remedies.with_lower_lr(finding)
            result.append(finding)
            if finding.severity != "info":
                self.findings.append(finding)
                if finding.kind not in announced:
                    announced.add(finding.kind)
                    warnings.warn(str(finding), HealthWarning, stacklevel=2)
        return result


def monitor(
    model: nn.Module,
    every: int = EVERY,
    log: Log | None = None,
    *,
    thresholds: Thresholds | Mapping[str, float] | None = None,
    all_ranks: bool = True,
) -> Monitor:
    """Diagnose a model as it trains, from its own forward and backward passes.

    A step is a call of the model in training mode with gradients. Each new finding is a
    `HealthWarning`.

    Args:
        every: Check steps 0, 1, 2, 4, 8 and so on, up to `every`, and then every `every` steps.
        log: Called with each scalar's name, its value and the step, as in `writer.add_scalar`.
        thresholds: Any of the fields of `Thresholds`.
        all_ranks: With a process group, merge the statistics. Every rank then needs a monitor.
    """
    require_module(model, "monitor")
    if not isinstance(every, int) or every < 1:
        raise ValueError(f"every must be a positive integer, but got {every!r}.")
    if log is not None and not callable(log):
        raise TypeError("log must be a function of name, value and step: pass writer.add_scalar.")
    return Monitor(model, every, log, Thresholds.of(thresholds), all_ranks)
