"""Finding the parts of a model that a diagnosis could not check."""

from collections.abc import Iterator

import torch
from torch import nn

from nonlin.health.gradients import layer_of
from nonlin.health.record import Record


def unseen_parts(model: nn.Module, record: Record) -> dict[str, str]:
    """The name of each unchecked part, with the reason."""
    if not record.passes:
        return {}
    steps = [path.split(".") for path in record.ran]
    entered = {".".join(names[:count]) for names in steps for count in range(len(names) + 1)}
    flow = record.flow
    hidden = {layer_of(name): why for name, why in flow.hidden.items() if name not in flow.ran}
    return dict(_unseen_modules(model, "", entered, set())) | hidden | flow.unseen | record.unseen


def _unseen_modules(
    module: nn.Module, path: str, entered: set[str], visited: set[nn.Module]
) -> Iterator[tuple[str, str]]:
    if module in visited:  # A shared module goes by its first name.
        return
    visited.add(module)
    if isinstance(module, torch.jit.ScriptModule):
        yield path, "it is TorchScript"
    elif path in entered:
        for name, child in module.named_children():
            yield from _unseen_modules(child, f"{path}.{name}".removeprefix("."), entered, visited)
    elif any(each.requires_grad for each in module.parameters()):
        yield path, "it never ran"
