"""Modules for the gated units and for maxout."""

from typing import Any, Literal

import torch
from torch import Tensor

from nonlin.activations import gated
from nonlin.activations.activation import Activation
from nonlin.activations.packing import Layout
from nonlin.activations.registry import get


class GLU(torch.nn.GLU):
    """`nonlin.glu` as a `torch.nn.GLU`."""

    def forward(self, input: Tensor) -> Tensor:
        return gated.glu(input, self.dim)


class _Unit(torch.nn.Module):
    """Takes `gate` and `up` or, if it has a `layout`, one tensor packed along `dim`."""

    def __init__(self, layout: Layout | None, dim: int) -> None:
        super().__init__()
        self.layout = layout
        self.dim = dim

    def extra_repr(self) -> str:
        return f"layout={self.layout!r}, dim={self.dim}" if self.layout else ""


class Gated(_Unit):
    """activation(gate) · up, for any activation. `values` are its fixed arguments."""

    def __init__(
        self,
        activation: str | Activation,
        layout: Layout | None = None,
        dim: int = -1,
        **values: Any,
    ) -> None:
        super().__init__(layout, dim)
        self.activation = get(activation).module(dim=dim, **values)

    def forward(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        return self.activation.gated(gate, up, layout=self.layout, dim=self.dim)


class BilinearGLU(Gated):
    """gate · up. `torch.nn.Bilinear` is something else: a layer with weights."""

    def __init__(self, layout: Layout | None = None, dim: int = -1) -> None:
        super().__init__("identity", layout, dim)


class ReGLU(Gated):
    """relu(gate) · up."""

    def __init__(self, layout: Layout | None = None, dim: int = -1) -> None:
        super().__init__("relu", layout, dim)


class GEGLU(Gated):
    """gelu(gate) · up."""

    def __init__(
        self,
        layout: Layout | None = None,
        dim: int = -1,
        approximate: Literal["none", "tanh"] = "none",
    ) -> None:
        super().__init__("gelu", layout, dim, approximate=approximate)


class SwiGLU(Gated):
    """silu(gate) · up."""

    def __init__(self, layout: Layout | None = None, dim: int = -1) -> None:
        super().__init__("silu", layout, dim)


class ClampedSwiGLU(_Unit):
    """`nonlin.clamped_swiglu`, the unit of gpt-oss."""

    def __init__(
        self, layout: Layout | None = None, dim: int = -1, alpha: float = 1.702, limit: float = 7.0
    ) -> None:
        super().__init__(layout, dim)
        self.alpha = alpha
        self.limit = limit

    def forward(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        return gated.clamped_swiglu(
            gate, up, self.alpha, self.limit, layout=self.layout, dim=self.dim
        )


class Maxout(torch.nn.Module):
    """The largest of each group of `pieces` elements along `dim`."""

    def __init__(self, pieces: int = 2, dim: int = -1) -> None:
        super().__init__()
        self.pieces = pieces
        self.dim = dim

    def forward(self, input: Tensor) -> Tensor:
        return gated.maxout(input, self.pieces, self.dim)

    def extra_repr(self) -> str:
        return f"pieces={self.pieces}, dim={self.dim}"
