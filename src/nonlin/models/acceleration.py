"""`accelerate` and `restore`."""

import torch
from torch import nn

from nonlin import internals
from nonlin.models import entry, logits, snapshots, thresholds
from nonlin.models.recording import Recorder
from nonlin.models.report import AccelerationReport, Entry
from nonlin.models.survey import Finding, survey
from nonlin.ops.guard import KERNEL_DTYPES
from nonlin.workloads.inputs import Inputs
from nonlin.workloads.preserving import preserved, undone_on_error


def accelerate(
    model: nn.Module, *, dropout: bool = True, inputs: object = None
) -> AccelerationReport:
    """Make a model leaner and faster, in place, and report what changed.

    The model's own code still runs at every call. Its activations, gates, norms and dropout run as
    fused kernels, however they are written, and their results are recomputed in backward. It
    computes the same function, and keeps its classes, parameters, hooks and state-dict keys.
    Calling this again is harmless. `restore` undoes it.

    Args:
        dropout: Dropout keeps its distribution but not torch's random stream. False leaves it.
        inputs: A tensor, a tuple or a dict. The model is run on them once, and the report
            tells what ran. Without them it tells what is expected to.
    """
    require_module(model, "accelerate")
    if not internals.KERNELS_ARE_ENABLED:
        return AccelerationReport([], type(model).__name__, False, False)
    findings = list(survey(model, dropout))
    with undone_on_error(model):
        for module in model.modules():
            entry.uninstall(module)
            if _can_be_entered(module, module is model):
                entry.install(module, dropout)
            for weight in module.parameters(recurse=False):
                if not nn.parameter.is_lazy(weight) and logits.is_head(weight.shape):
                    snapshots.make_shareable(weight)
        recorder = None if inputs is None else _record(model, Inputs.of(inputs))
    may_drop = any(each.formula == "dropout" and each.gains for each in findings)
    kinds = {path: type(module).__name__ for path, module in model.named_modules()}
    entries = [
        Entry(each.path, kinds[each.path], each.formula, each.reason, _min_elements(each))
        for each in (findings if recorder is None else _as_recorded(findings, recorder))
    ]
    return AccelerationReport(entries, type(model).__name__, recorder is not None, may_drop)


def restore(model: nn.Module) -> None:
    """Undo `accelerate`, in place. A model that was never accelerated is not changed."""
    require_module(model, "restore")
    for module in model.modules():
        entry.uninstall(module)


def require_module(model: object, verb: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"{verb} needs a torch.nn.Module, but got {type(model).__name__}. "
            "For a pipeline or a trainer, pass its .model"
        )


def _can_be_entered(module: nn.Module, is_root: bool) -> bool:
    """Any part may be called alone, or by a checkpoint. torch's leaves make one call each."""
    if isinstance(module, torch.jit.ScriptModule) or type(module).forward is nn.Module.forward:
        return hasattr(module, "_orig_mod")  # What torch.compile returns has its own forward.
    if type(module) is nn.Sequential and all(each._modules for each in module.children()):
        return is_root  # Its layers are entered, and a tiny model has no time to spare.
    is_torchs = (type(module).forward.__module__ or "").startswith("torch.nn.")
    return is_root or bool(module._modules) or not is_torchs


def _record(model: nn.Module, inputs: Inputs) -> Recorder:
    recorder, inputs = Recorder(), inputs.map(torch.clone)
    with preserved(model), recorder.following(model), torch.inference_mode(False):
        model(*inputs.args, **inputs.kwargs)
    return recorder


def _as_recorded(findings: list[Finding], recorder: Recorder) -> list[Finding]:
    """The kernels that ran, and the modules that ran without one although they might have had."""
    ran = [Finding(path, name, reason, True) for (path, name), reason in recorder.kernels.items()]
    for each in findings:
        if each.path in recorder.inputs and each.path not in recorder.fused:
            reason = _why_not(each, recorder) if each.gains else each.reason
            ran.append(Finding(each.path, each.formula, reason, False))
    return ran


def _why_not(finding: Finding, recorder: Recorder) -> str:
    given = recorder.inputs[finding.path]
    if given is not None and given[0].is_floating_point and given[0] not in KERNEL_DTYPES:
        return f"there are no kernels for {given[0]}"
    if given is not None and given[1] < max(_min_elements(finding) or 0, thresholds.TRAINING):
        return f"its input is too small to gain: {given[1]:,} elements"
    if finding.path not in recorder.followed:
        return "it runs alone in a checkpoint, or in a module whose own input is small"
    if finding.formula == "dropout":
        return "it dropped nothing in this call"
    return "no kernel would gain in this call"


def _min_elements(finding: Finding) -> int | None:
    if not finding.gains:
        return None
    if finding.formula == "dropout":
        return thresholds.DROPOUT
    is_norm = (finding.formula or "").partition(" ")[0] == "norm"
    return thresholds.CHANNEL_NORM if is_norm else thresholds.DEFERRED
