"""How the two halves of a gated unit lie in one tensor."""

from collections.abc import Sequence
from typing import Any, Literal

from nonlin.ops.packed import Cut

Layout = Literal["first", "second", "interleaved"]


def parts_along(dim: int, slices: Sequence[slice]) -> Cut:
    indices = [(*[slice(None)] * dim, part) for part in slices]
    return lambda packed: [packed[index] for index in indices]


def halves(gate: Any, up: Any, layout: Layout | None, dim: int) -> Cut | None:
    """What cuts a packed `gate` into the activated half and the other, or None if `up` is given."""
    if up is not None:
        if layout is not None:
            raise ValueError("layout describes one packed tensor, but two tensors were given.")
        return None
    if layout not in ("first", "second", "interleaved"):
        raise ValueError(
            f"Pass `up`, or say where the packed tensor has its activated half, not {layout!r}: "
            "layout='first' (Phi-3, vLLM), 'second' (torch's glu) or 'interleaved' (gpt-oss)."
        )
    if not -gate.ndim <= dim < gate.ndim or gate.shape[dim] % 2:
        raise ValueError(
            f"A packed tensor needs an even size along dim={dim}, "
            f"but has shape {tuple(gate.shape)}."
        )
    half = gate.shape[dim] // 2
    if layout == "interleaved":
        return parts_along(dim % gate.ndim, [slice(0, None, 2), slice(1, None, 2)])
    slices = [slice(0, half), slice(half, None)]
    return parts_along(dim % gate.ndim, slices if layout == "first" else slices[::-1])
