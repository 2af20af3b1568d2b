"""Running a user's model without changing it."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


class RandomState:
    """The state of the global generators of Python, NumPy and torch on the CPU, when it is made."""

    def __init__(self) -> None:
        self.python, self.torch = random.getstate(), torch.get_rng_state()
        self.numpy: Any = np.random.get_state()

    def has_changed(self) -> bool:
        now = RandomState()
        return not (
            self.python == now.python
            and torch.equal(self.torch, now.torch)
            and all(map(np.array_equal, self.numpy, now.numpy))
        )

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.torch)


@contextmanager
def preserved(model: nn.Module) -> Iterator[None]:
    """Restore the modules' buffers, modes and attributes, and the random state, after the body."""
    if any(nn.parameter.is_lazy(each) for each in (*model.parameters(), *model.buffers())):
        raise ValueError("The model has lazy layers, which a run would change. Run it once first.")
    with ExitStack() as undo:
        devices = {each.device for each in model.parameters()}
        kind = next((each.type for each in devices if each.type not in ("cpu", "meta")), "cuda")
        indices = [each.index or 0 for each in devices if each.type == kind]
        undo.enter_context(torch.random.fork_rng(indices, device_type=kind))
        undo.callback(RandomState().restore)
        copies: dict[int, Tensor] = {}
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                for table in (vars(module), module._buffers, module._parameters):
                    undo.callback(_refill, table, dict(table))
            _substitute_copies(module, copies, undo)
        yield


@contextmanager
def undone_on_error(model: nn.Module) -> Iterator[None]:
    """If the body fails, each module gets back its class, children and attributes."""
    with ExitStack() as undo:
        for module in model.modules():
            undo.callback(set_class, module, type(module))
            for table in (vars(module), module._modules):
                undo.callback(_refill, table, dict(table))
        yield
        undo.pop_all()


def set_class(module: nn.Module, new_class: type[nn.Module]) -> None:
    # A module's own __setattr__ may forbid or redirect assignments.
    object.__setattr__(module, "__class__", new_class)


def _substitute_copies(module: nn.Module, copies: dict[int, Tensor], undo: ExitStack) -> None:
    """Swap in copies of tensors that a run may write to, so graphs that saved them stay valid."""
    for name, buffer in list(module._buffers.items()):
        if buffer is not None:
            if id(buffer) not in copies:
                copies[id(buffer)] = buffer.clone()
            undo.callback(module._buffers.__setitem__, name, buffer)
            module._buffers[name] = copies[id(buffer)]
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
        weight = module.weight
        module.weight = nn.Parameter(weight.detach().clone(), weight.requires_grad)


def _refill(table: dict[str, Any], content: dict[str, Any]) -> None:
    table.clear()
    table.update(content)
