"""Recomputing a kernel's output in backward, so that the operation after it need not save it.

The layer after an activation saves the activation's output, and the activation has saved its
input. One of the two is enough. All else is passed on to the saved-tensor hooks that were active
already, so checkpointing and offloading see only what is still saved.
"""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from nonlin import internals
from nonlin.kernels.operands import split
from nonlin.ops import guard
from nonlin.ops.calls import recorded_call

# The most kernels that may run to recompute one tensor.
_MAX_CHAIN_LENGTH = 3
_MAX_VECTOR_LENGTH = 2**16
_CAST, _VIEW = "ToCopyBackward0", "ViewBackward0"

_exposed: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def mark_exposed(tensor: Tensor) -> None:
    """Never recompute this tensor: its memory may be written without a version bump."""
    _exposed.add(tensor.untyped_storage())


def may_be_recomputed(tensor: Tensor) -> bool:
    """A quick test that rules most tensors out."""
    node = guard.base_of(tensor).grad_fn
    return node is not None and (hasattr(node, "recorded") or node.name() == _CAST)


def costs_nothing_to_save(tensor: Tensor, since: int) -> bool:
    """Whether the tensor's node saves it already, or it can be recomputed within the limit."""
    node = tensor.grad_fn
    if type(tensor) is not Tensor or node is None or guard.sequence_nr(node) < since:
        return False
    if not may_be_recomputed(tensor):
        return guard.saved_result(node) is not None
    source = None if _is_modified(tensor) else _recomputation(guard.base_of(tensor), since)
    return source is not None and source.kernels < _MAX_CHAIN_LENGTH


def mark_modified(inputs: Iterable[Any]) -> bool:
    """Mark the inputs that were modified in place, and return whether any may be recomputed.

    Call it before an operation. A cast or a dropout does not save its input, so its node could not
    tell afterwards that the input had been modified.
    """
    found = False
    for each in inputs:
        if type(each) is Tensor and may_be_recomputed(each):
            found = True
            if _is_modified(each):
                node: Any = guard.base_of(each).grad_fn
                node.metadata["nonlin modified"] = True
    return found


class recomputing(saved_tensors_hooks):
    """Saved-tensor hooks that drop a kernel's output, and recompute it in backward.

    Outputs of nodes with a sequence number below `since` are saved as usual. A checkpoint's second
    run gets those as plain inputs, and must save the same tensors as the first run.
    """

    def __init__(self, since: int) -> None:
        super().__init__(partial(_pack, since, guard.saved_tensor_hooks()), _Saved.get)


class _Saved:
    """A saved tensor that is fetched once per backward pass, and cached until its last use."""

    # The tensor itself if it is a small weight. A recomputation clones it.
    vector: Tensor | None = None

    def __init__(self, fetch: Callable[[], Tensor], kernels: int = 0, users: int = 1) -> None:
        self.fetch, self.kernels, self.users = fetch, kernels, users
        self.uses = 0
        self.value: Tensor | None = None

    @guard.never_compiled(with_callees=True)
    def get(self) -> Tensor:
        value = self.fetch() if self.value is None else self.value
        self.uses += 1
        self.value = value if self.uses % self.users else None
        return value


def _pack(since: int, outer: guard.Hooks | None, tensor: Tensor) -> _Saved:
    if type(tensor) is Tensor and may_be_recomputed(tensor) and not _is_modified(tensor):
        base = guard.base_of(tensor)
        is_view = base.dtype == tensor.dtype and not tensor.is_neg()
        if is_view and (source := _recomputation(base, since)):
            source.users += 1
            geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
            return _Saved(lambda: source.get().as_strided(*geometry), source.kernels)
    if (node := tensor.grad_fn) and guard.sequence_nr(node) == internals.next_sequence_nr() - 1:
        tensor = tensor.detach()  # An output would keep its own node alive.
    saved = _saved_as_is(tensor) if outer is None else _Saved(partial(outer[1], outer[0](tensor)))
    if _is_vector(tensor):
        saved.vector = tensor.detach()
    return saved


def _is_modified(tensor: Tensor) -> bool:
    original = getattr(guard.base_of(tensor).grad_fn, "output_version", 0)
    return guard.version(tensor) != original or tensor.untyped_storage() in _exposed


def _is_vector(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_nested
    return is_plain and _MAX_VECTOR_LENGTH >= tensor.numel() == max(tensor.shape, default=1)


def _saved_as_is(tensor: Tensor) -> _Saved:
    """Save the tensor itself, with the version check that autograd skips under hooks."""
    kept = tensor if tensor.grad_fn is None else tensor.detach()
    version = guard.version(kept)

    def fetch() -> Tensor:
        if guard.version(kept) != version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: it is at version {guard.version(kept)}, not {version}."
            )
        return kept

    return _Saved(fetch)


def _recomputation(tensor: Tensor, since: int) -> _Saved | None:
    """A bit-exact recomputation of this tensor from what is saved anyway, or None."""
    node: Any = tensor.grad_fn
    if recorded := recorded_call(node):  # An output that its own node saves costs nothing more.
        return None if recorded[0].saves == "output" else _output_of(node, since)
    # Autocast gives each matrix product a rounded copy of its own.
    source = _output_of(node.next_functions[0][0], since) if node.name() == _CAST else None
    if source is None:
        return None
    source.users += 1
    layout: dict[str, Any] = {"dtype": tensor.dtype, "device": tensor.device}
    allocate = partial(torch.empty_strided, tensor.shape, tensor.stride(), **layout)
    return _Saved(lambda: allocate().copy_(source.get().detach()), source.kernels, users=0)


def _output_of(node: Any, since: int) -> _Saved | None:
    """The recomputation of a node's output, which all its consumers share, or None."""
    if node is None or guard.sequence_nr(node) < since or "nonlin modified" in node.metadata:
        return None
    known = node.metadata.get("nonlin output")
    try:
        output = (known and known()) or _new_output_of(node, since)
    except RuntimeError:  # A backward pass has freed what the node saved.
        return None
    if output is not None:
        node.metadata["nonlin output"] = weakref.ref(output)
    return output


def _new_output_of(node: Any, since: int) -> _Saved | None:
    recorded = recorded_call(node)
    if recorded is None and node.name() == _VIEW:
        shape, base = guard.output_shape(node), _output_of(node.next_functions[0][0], since)
        return _recomputed(lambda saved: saved[0].reshape(shape), [base])
    if recorded is None:  # torch's relu and softmax save their results.
        slot = guard.saved_result(node)
        return slot and _recomputed(lambda saved: saved[0], [_from_slot(slot)])
    call, numbers = recorded
    if not call.can_recompute:
        return None
    parts = [_from_slot(slot) for slot in guard.saved_slots(node)]
    if call.saves == "output":
        return _recomputed(lambda saved: saved[0], parts[:1])
    if call.saves == "nothing":
        parts.insert(0, _output_of(node.next_functions[0][0], since))

    def recompute(saved: list[Tensor]) -> Tensor:
        placeholder, *others = saved
        values = call.values(others if call.saves == "nothing" else saved, numbers, placeholder)
        return call.operation.plan(values)(*split(values))[0]

    return _recomputed(recompute, parts)


def _from_slot(slot: Any) -> _Saved | None:
    """The tensor in a `SavedTensor`. None if other hooks packed it: they may unpack only once."""
    content: Any = slot.data
    if not isinstance(content, _Saved):
        if guard.has_unpack_hook(slot) or content is None:
            return None
        vector = content if _is_vector(content) else None
        content = _saved_as_is(content)
        content.users, content.vector = 0, vector
    if content.vector is None:
        return content
    # FSDP frees a weight's memory from the end of its layer's forward until its backward.
    if not content.vector.untyped_storage().data_ptr():
        return None
    copy = content.vector.detach().clone()
    return _Saved(lambda: copy, users=0)


def _recomputed(compute: Callable[[list[Tensor]], Tensor], parts: list[Any]) -> _Saved | None:
    if None in parts or (kernels := max(part.kernels for part in parts)) >= _MAX_CHAIN_LENGTH:
        return None
    for part in parts:
        part.users += 1

    def fetch() -> Tensor:
        saved = [part.get() for part in parts]
        with guard.plain_execution():
            return compute([each.detach() for each in saved])

    return _Saved(fetch, kernels + 1, users=0)
