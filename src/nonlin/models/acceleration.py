"""`accelerate` and `restore`."""

from torch import nn

from nonlin.models import patch
from nonlin.models.report import AccelerationReport, Entry


def accelerate(model: nn.Module, *, dropout: bool = True) -> AccelerationReport:
    """Make a model leaner and faster, in place, and report what changed.

    Activations, gates, norms and dropout get fused kernels, and their results are recomputed in
    backward, not saved. The model computes the same function, and keeps its parameters, hooks and
    state-dict keys. Dropout keeps its distribution but not torch's random stream; `dropout=False`
    leaves it alone.

    Modules are recognised by what they compute. One that would not gain, or that cannot be shown
    to equal a kernel, is left as it is, and the report says why. Calling this again is harmless,
    and takes in whatever has changed since. `restore` undoes it.
    """
    from nonlin.models.planning import plan  # Kept out of `import nonlin`.

    require_module(model, "accelerate")
    entries = []
    classes = {id(module): patch.original_class(module) for module in model.modules()}
    for place in plan(model, dropout):
        if (verdict := place.verdict) is None:
            continue
        original, min_elements = classes[id(place.module)], None
        if verdict.patch is not None:
            classes[id(place.module)] = patch.patched_class(original, verdict.patch)
            min_elements = verdict.patch.min_elements
        entries.append(
            Entry(place.path, original.__name__, verdict.formula, verdict.reason, min_elements)
        )
    _set_classes([(module, classes[id(module)]) for module in model.modules()])
    return AccelerationReport(entries)


def restore(model: nn.Module) -> None:
    """Undo `accelerate`, in place. A model that was never accelerated is not changed."""
    require_module(model, "restore")
    for module in model.modules():
        patch.remove(module)


def require_module(model: object, verb: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"{verb} needs a torch.nn.Module, but got {type(model).__name__}. "
            "For a pipeline or a trainer, pass its .model"
        )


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
