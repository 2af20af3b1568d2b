"""`accelerate` and `restore`."""

import torch
from torch import nn

from nonlin import internals
from nonlin.kernels.cpu import host
from nonlin.models import entry, logits, snapshots, thresholds
from nonlin.models.recording import Recorder
from nonlin.models.report import AccelerationReport, ModuleEntry
from nonlin.models.survey import Finding, survey
from nonlin.models.thresholds import Category
from nonlin.ops.guard import KERNEL_DTYPES
from nonlin.workloads.inputs import Inputs
from nonlin.workloads.preserving import preserved, undone_on_error


def accelerate(
    model: nn.Module, *, dropout: bool = True, inputs: object = None
) -> AccelerationReport:
    """Make a model use less memory and time, in place, and report what changed.

    The model's own code still runs at every call. Its activations, gates, norms and dropout run as
    fused kernels, however they are written, and their results are recomputed in backward. It
    computes the same function, and keeps its classes, parameters, hooks and state-dict keys.
    Calling this again is harmless. `restore` undoes it.

    Args:
        dropout: Dropout keeps its distribution but not torch's random stream. False keeps torch's.
        inputs: A tensor, a tuple or a dict. The model is run on them once, and the report
            lists the kernels that ran. Without them it lists those that are expected.
    """
    require_module(model, "accelerate")
    without_kernels = AccelerationReport([], type(model).__name__, False, False, has_kernels=False)
    if not internals.KERNELS_ARE_ENABLED:
        return without_kernels
    findings = list(survey(model, dropout))
    with undone_on_error(model):
        for module in model.modules():
            entry.uninstall(module)
            if _needs_settings(module, module is model):
                entry.install(module, dropout)
            for weight in module.parameters(recurse=False):
                if not nn.parameter.is_lazy(weight) and logits.is_head(weight.shape):
                    snapshots.make_shareable(weight)
        recorder = None if inputs is None else _record(model, Inputs.of(inputs))
    if all(each.is_cpu for each in model.parameters()) and host() is None:
        return without_kernels
    listed = findings if recorder is None else _as_recorded(findings, recorder)
    may_drop = any(each.category is Category.DROPOUT for each in (*findings, *listed))
    class_names = {path: type(module).__name__ for path, module in model.named_modules()}
    entries = [
        ModuleEntry(each.path, class_names[each.path], each.formula, each.reason, each.min_elements)
        for each in listed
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


def _needs_settings(module: nn.Module, is_root: bool) -> bool:
    """Whether a call of this module should be able to open a `FusionMode`.

    Any submodule may be called on its own, or by a checkpoint. torch's leaf modules are skipped,
    because each makes only one call.
    """
    if isinstance(module, torch.jit.ScriptModule) or type(module).forward is nn.Module.forward:
        return hasattr(module, "_orig_mod")  # torch.compile's wrapper has its own forward.
    if type(module) is nn.Sequential and all(each._modules for each in module.children()):
        return is_root  # Its children get settings, and a tiny model would notice the overhead.
    is_from_torch = (type(module).forward.__module__ or "").startswith("torch.nn.")
    return is_root or bool(module._modules) or not is_from_torch


def _record(model: nn.Module, inputs: Inputs) -> Recorder:
    """Run the model once without changing it, and record which kernels ran."""
    recorder, inputs = Recorder(), inputs.map(torch.clone)
    with preserved(model), recorder.recording(model), torch.inference_mode(False):
        model(*inputs.args, **inputs.kwargs)
    return recorder


def _as_recorded(findings: list[Finding], recorder: Recorder) -> list[Finding]:
    """The kernels that ran, and the surveyed modules that ran without a kernel."""
    ran = [Finding(*path_and_name, *rest) for path_and_name, rest in recorder.kernels.items()]
    for each in findings:
        if each.path in recorder.inputs and each.path not in recorder.fused:
            reason = each.reason if each.category is None else _why_not(each, recorder)
            ran.append(Finding(each.path, each.formula, reason, None))
    return ran


def _why_not(finding: Finding, recorder: Recorder) -> str:
    """Why a module that was expected to get a kernel ran without one."""
    if (given := recorder.inputs[finding.path]) is not None:
        dtype, elements = given
        if dtype.is_floating_point and dtype not in KERNEL_DTYPES:
            return f"there are no kernels for {dtype}"
        if elements < max(finding.min_elements or 0, thresholds.TRAINING):
            return f"its input is too small to gain: {elements:,} elements"
    if finding.path not in recorder.under_mode:
        return "it runs on its own in a checkpoint, or inside a module whose input is small"
    if finding.category is Category.DROPOUT:
        return "it dropped nothing in this call"
    return "no kernel would be faster or save memory in this call"
