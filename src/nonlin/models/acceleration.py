"""`accelerate` and `restore`."""

import warnings
from collections.abc import Iterator

import torch
from torch import nn

from nonlin.activations.registry import names
from nonlin.models import patch
from nonlin.models.examiner import Examiner, Verdict
from nonlin.models.report import AccelerationReport, Entry
from nonlin.models.settings import is_torch_function


def accelerate(model: nn.Module) -> AccelerationReport:
    """Give the model's activation modules fused kernels, in place, and report what changed.

    The model computes the same function, and keeps its parameters, hooks and state-dict keys.
    Modules are recognised by what they compute. One that would not gain, or that cannot be shown
    to equal a pointwise formula, is left as it is, and the report says why. Calling this again is
    harmless, and takes in whatever has changed since. `restore` undoes it.
    """
    _require_module(model, "accelerate")
    entries: list[Entry] = []
    classes = {id(module): patch.original_class(module) for module in model.modules()}
    for path, module, verdict in _examine_all(model):
        original = patch.original_class(module)
        if verdict is not None:
            entries.append(_entry(path, original, verdict))
            if verdict.patch is not None:
                classes[id(module)] = patch.patched_class(original, verdict.patch)
        entries.extend(_functions_held(path, module))
    _set_classes([(module, classes[id(module)]) for module in model.modules()])
    return AccelerationReport(entries)


def restore(model: nn.Module) -> None:
    """Undo `accelerate`, in place. A model that was never accelerated is not changed."""
    _require_module(model, "restore")
    for module in model.modules():
        patch.remove(module)


def _require_module(model: object, verb: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"{verb} needs a torch.nn.Module, but got {type(model).__name__}. "
            "For a pipeline or a trainer, pass its .model"
        )


def _examine_all(model: nn.Module) -> list[tuple[str, nn.Module, Verdict | None]]:
    """Each module once, parents first. The parts of a module that is fused whole are skipped."""
    examiner = Examiner()
    results = []
    seen = set()
    pending = [("", model)]
    # The probes need autograd and plain float32, whatever the caller has switched on.
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        warnings.catch_warnings(action="ignore"),
    ):
        while pending:
            path, module = pending.pop()
            if id(module) in seen:
                continue
            seen.add(id(module))
            verdict = examiner.examine(module)
            results.append((path, module, verdict))
            if verdict is None or verdict.patch is None:
                children = [(_join(path, name), child) for name, child in module.named_children()]
                pending.extend(reversed(children))
    return results


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _entry(path: str, original: type, verdict: Verdict) -> Entry:
    common = (path, original.__name__, verdict.formula, verdict.reason)
    if verdict.patch is None:
        return Entry(*common)
    return Entry(*common, verdict.patch.min_elements, verdict.patch.with_gradients)


def _functions_held(path: str, module: nn.Module) -> Iterator[Entry]:
    """Activations that a block keeps as plain functions, as TransformerEncoderLayer does."""
    if next(module.children(), None) is None:
        return
    for name, value in vars(module).items():
        if is_torch_function(value) and value.__name__ in names():
            reason = "it is held as a function, not as a module"
            yield Entry(_join(path, name), "function", value.__name__, reason)


def _set_classes(targets: list[tuple[nn.Module, type[nn.Module]]]) -> None:
    """Change all of them or, if one fails, none."""
    changed = []
    try:
        for module, new_class in targets:
            if type(module) is not new_class:
                changed.append((module, type(module)))
                patch.set_class(module, new_class)
    except BaseException:
        for module, previous in changed:
            if type(module) is not previous:
                patch.set_class(module, previous)
        raise
