"""Gated linear units (Dauphin et al., 2016; Shazeer, 2020), and maxout.

Each unit takes `gate` and `up`, or one packed tensor and its `layout` along `dim`:

- "first": the activated half comes first, as in Phi-3, ModernBERT and vLLM.
- "second": it comes second, as in torch's glu and timm's GluMlp.
- "interleaved": it has the even positions, as in gpt-oss.
"""

import functools
from typing import Literal

import torch
from torch import Tensor
from torch.overrides import is_tensor_like

from nonlin.activations.activation import Value, activation
from nonlin.activations.catalogue.others import identity
from nonlin.activations.catalogue.rectifiers import relu
from nonlin.activations.catalogue.saturating import sigmoid
from nonlin.activations.catalogue.self_gated import gelu, silu, swish
from nonlin.activations.packing import Layout, halves
from nonlin.formula import Formula
from nonlin.formula.formula import UP
from nonlin.formula.graph import Node, is_nan, substitute, where
from nonlin.ops import uses_kernel
from nonlin.ops.dispatch_cache import DispatchCache, PreparedCall
from nonlin.ops.elementwise import prepare_pointwise
from nonlin.ops.packed import Slices, prepare_packed

# Beyond this many pieces, torch's reduction is the better kernel.
_MAX_FUSED_PIECES = 8


@torch.fx.wrap  # fx cannot trace branches on a shape.
def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half times σ of the second, as in torch."""
    return sigmoid.gated(input, layout="second", dim=dim)


def bilinear(
    gate: Tensor, up: Tensor | None = None, *, layout: Layout | None = None, dim: int = -1
) -> Tensor:
    """gate · up."""
    return identity.gated(gate, up, layout=layout, dim=dim)


def reglu(
    gate: Tensor, up: Tensor | None = None, *, layout: Layout | None = None, dim: int = -1
) -> Tensor:
    """relu(gate) · up."""
    return relu.gated(gate, up, layout=layout, dim=dim)


def geglu(
    gate: Tensor,
    up: Tensor | None = None,
    approximate: Literal["none", "tanh"] = "none",
    *,
    layout: Layout | None = None,
    dim: int = -1,
) -> Tensor:
    """gelu(gate) · up."""
    return gelu.gated(gate, up, approximate, layout=layout, dim=dim)


def swiglu(
    gate: Tensor, up: Tensor | None = None, *, layout: Layout | None = None, dim: int = -1
) -> Tensor:
    """silu(gate) · up."""
    return silu.gated(gate, up, layout=layout, dim=dim)


def _clamped_formula() -> Formula:
    @activation
    def unit(x: Tensor, alpha: Tensor, limit: Tensor, up: Tensor) -> Tensor:
        return swish(x.clamp(max=limit), alpha) * (up.clamp(-limit, limit) + 1)

    *variables, up = unit.formula.variables
    return Formula([*variables, UP], [substitute(unit.formula.body, {up: UP})])


_CLAMPED = _clamped_formula()


def clamped_swiglu(
    gate: Tensor,
    up: Tensor | None = None,
    alpha: Value = 1.702,
    limit: Value = 7.0,
    *,
    layout: Layout | None = None,
    dim: int = -1,
) -> Tensor:
    """gpt-oss's unit: g σ(αg) (u + 1), with g = min(gate, limit) and u = up clamped to ±limit."""
    return _clamped_swiglu.call((gate, up, alpha, limit, layout, dim))


@DispatchCache
def _clamped_swiglu(
    gate: Tensor, up: Tensor | None, alpha: Value, limit: Value, layout: Layout | None, dim: int
) -> Tensor | PreparedCall:
    if not is_tensor_like(gate):
        raise TypeError(f"clamped_swiglu takes a tensor, but got {type(gate).__name__}.")
    parameters = [each if isinstance(each, Tensor) else float(each) for each in (alpha, limit)]
    slices = halves(gate, up, layout, dim)
    if slices is None:
        return prepare_pointwise(_CLAMPED, (gate, *parameters, up))
    return prepare_packed(_CLAMPED, gate, slices, *parameters)


@torch.fx.wrap
def maxout(input: Tensor, pieces: int = 2, dim: int = -1) -> Tensor:
    """The largest of each group of `pieces` elements along `dim`. Goodfellow et al. (2013).

    At a tie, the first element gets the gradient.
    """
    return _maxout.call((input, pieces, dim))


@DispatchCache
def _maxout(input: Tensor, pieces: int, dim: int) -> Tensor | PreparedCall:
    if not isinstance(pieces, int) or pieces < 1 or input.size(dim) % pieces:
        raise ValueError(
            f"maxout needs a whole number of groups, but got pieces={pieces!r} for "
            f"{input.size(dim)} elements along dim={dim}."
        )
    dim %= input.ndim
    if pieces > _MAX_FUSED_PIECES or not uses_kernel(input):
        return torch.unflatten(input, dim, (input.size(dim) // pieces, pieces)).max(dim + 1).values
    slices = Slices(dim, tuple((start, None, pieces) for start in range(pieces)))
    return prepare_packed(_largest_of(pieces), input, slices)


@functools.cache
def _largest_of(count: int) -> Formula:
    pieces = [Node("input", value=f"x{index}") for index in range(count)]
    best = functools.reduce(lambda a, b: where((a >= b) | is_nan(a), a, b), pieces)
    return Formula(pieces, [best])
