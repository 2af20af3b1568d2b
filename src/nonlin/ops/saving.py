"""What a kernel's autograd node keeps of its values, and getting them back."""

from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor

from nonlin.ops.guard import version

Reads = Literal["input", "output", "nothing"]


def save(ctx: Any, values: Sequence[Any], reads: Reads, result: Tensor) -> None:
    """Keep every value but the first, and for the first what backward `reads`."""
    ctx.reads = reads
    if reads == "nothing":
        tensors, ctx.input_was_fresh = [], is_fresh(values[0])
    else:
        tensors = [values[0] if reads == "input" else result]
    ctx.numbers = numbers = []
    for value in values[1:]:
        if type(value) is not float:
            tensors.append(value)
            value = None
        numbers.append(value)
    ctx.save_for_backward(*tensors)


def is_fresh(tensor: Tensor) -> bool:
    """Whether the tensor is as its operation left it, so that repeating that gives it again."""
    return version(tensor) == getattr(tensor.grad_fn, "version_left", 0)


def in_places(gradients: Sequence[Tensor], wanted: Sequence[bool]) -> Sequence[Tensor | None]:
    """The gradients of the wanted values, with None for each of the others."""
    if len(gradients) == len(wanted):
        return gradients
    found = iter(gradients)
    return [next(found) if is_wanted else None for is_wanted in wanted]


def require_memory(values: Sequence[Any], incoming: Tensor) -> None:
    """Refuse a saved tensor whose storage has been freed. torch's operations would crash on it."""
    for value in values:
        is_saved = isinstance(value, Tensor) and value is not incoming and value.numel()
        if is_saved and not value.untyped_storage().nbytes():
            raise RuntimeError("The memory of a tensor that was saved for backward has been freed.")


def restored(ctx: Any, stand_in: Any) -> list[Any]:
    """The values. If the first was not kept, `stand_in` takes its place."""
    saved = iter(ctx.saved_tensors)
    values = [stand_in if ctx.reads == "nothing" else next(saved)]
    for number in ctx.numbers:
        values.append(next(saved) if number is None else number)
    return values
