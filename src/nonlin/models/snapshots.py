"""Snapshots of tensors, which later writes do not affect. A weight's snapshot is copy-on-write."""

import functools
from contextlib import suppress
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakTensorKeyDictionary

from nonlin import internals
from nonlin.models import patches

# Each snapshot, and whether it still shares its memory with a weight that is being trained.
_taken = WeakTensorKeyDictionary()
_shared: WeakSet[torch.UntypedStorage] = WeakSet()


def is_snapshot(tensor: Tensor) -> bool:
    return tensor in _taken


def take(tensor: Tensor, is_private: bool, is_weight: bool) -> Tensor:
    """A differentiable snapshot. A private tensor, which no user code holds, is not copied."""
    if is_snapshot(tensor):
        return tensor
    shared = _copy_on_write(tensor) if is_weight and not is_private else None
    snapshot = tensor if is_private else tensor.clone() if shared is None else shared
    _taken[snapshot] = shared is not None and (tensor.requires_grad or tensor.grad is not None)
    return snapshot


def make_shareable(weight: nn.Parameter) -> None:
    """Copy a file-mapped weight that has no aliases to ordinary memory, for copy-on-write."""
    if type(weight) is nn.Parameter and weight.is_cpu and weight.layout == torch.strided:
        storage = weight.untyped_storage()
        if not (storage.resizable() or storage.is_shared()) and patches.has_one_user(storage):
            with torch.inference_mode(weight.is_inference()):
                weight.data = weight.data.clone()


def _copy_on_write(tensor: Tensor) -> Tensor | None:
    """A lazy clone, or None where that is unsafe.

    Writing moves the original to a new address, which an array, a CUDA graph or a flat buffer would
    not notice.
    """
    storage = tensor.untyped_storage()
    if not storage.resizable() or storage.nbytes() != tensor.nbytes:
        return None
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    _install_copy_hooks()
    _shared.add(storage)
    # The allocator does not own the memory, as when processes share it.
    with suppress(RuntimeError):
        return internals.lazy_clone(tensor)
    return None


@functools.cache
def _install_copy_hooks() -> None:
    """Make snapshots copy before an optimiser step, so that the weights keep their addresses.

    Also end copy-on-write before a storage is resized, as FSDP does to free a weight: torch cannot
    resize it otherwise.
    """
    resize = torch.UntypedStorage.resize_

    def resize_(storage: torch.UntypedStorage, size: int) -> Any:
        if storage in _shared:
            _shared.discard(storage)
            storage.data_ptr()
        return resize(storage, size)

    def copy(*_: Any) -> None:
        for snapshot, is_shared in [] if torch.compiler.is_compiling() else list(_taken.items()):
            if is_shared:
                snapshot.untyped_storage().data_ptr()  # Asking for a writable address copies it.
                _taken[snapshot] = False

    register_optimizer_step_pre_hook(copy)
    torch.UntypedStorage.resize_ = resize_  # type: ignore[assignment, method-assign]
