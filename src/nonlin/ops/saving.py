"""What a kernel's autograd node keeps of its values, and getting them back."""

from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor

from nonlin.ops.guard import version

Reads = Literal["input", "output", "nothing"]


def save(ctx: Any, values: Sequence[Any], reads: Reads, result: Tensor) -> None:
    """Keep every value but the first, and for the first what backward `reads`."""
    tensors = [] if reads == "nothing" else [values[0] if reads == "input" else result]
    ctx.reads = reads
    # Only an input that is as its own operation left it can be had by repeating that.
    ctx.input_was_fresh = reads == "nothing" and not version(values[0])
    ctx.numbers = numbers = []
    for value in values[1:]:
        if isinstance(value, Tensor):
            tensors.append(value)
            value = None
        numbers.append(value)
    ctx.save_for_backward(*tensors)


def restored(ctx: Any, stand_in: Any) -> list[Any]:
    """The values. If the first was not kept, `stand_in` takes its place."""
    saved = iter(ctx.saved_tensors)
    values = [stand_in if ctx.reads == "nothing" else next(saved)]
    for number in ctx.numbers:
        values.append(next(saved) if number is None else number)
    return values
