"""The layouts in which one tensor packs the two halves of a gated unit."""

from typing import Any, Literal

from nonlin.ops.packed import Slices

type Layout = Literal["first", "second", "interleaved"]


def halves(gate: Any, up: Any, layout: Layout | None, dim: int) -> Slices | None:
    """The activated half of a packed `gate` and the other half, or None if `up` is given."""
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
        return Slices(dim % gate.ndim, ((0, None, 2), (1, None, 2)))
    parts = (0, half, 1), (half, None, 1)
    return Slices(dim % gate.ndim, parts if layout == "first" else parts[::-1])
