"""torch's reductions and norms along the last dimension, as graphs.

Each takes the input's number of dimensions, then torch's own arguments, with nodes for tensors and
for numbers that vary. It raises TypeError for a call that no row kernel computes.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nonlin.formula.graph import Node, where
from nonlin.ops.rowwise import COUNT, row_mean, row_sum


def _require_last(ndim: int, dim: Any, keepdim: bool = True, **others: Any) -> None:
    if not keepdim or dim not in (-1, ndim - 1, (-1,), (ndim - 1,)):
        raise TypeError("It does not reduce the last dimension alone, and keep it.")
    if any(value not in (None, torch.float32) for value in others.values()):
        raise TypeError("It has an output or a dtype of its own.")


def _sum(ndim: int, x: Node, dim: Any = None, keepdim: bool = False, **others: Any) -> Node:
    _require_last(ndim, dim, keepdim, **others)
    return row_sum(x)


def _mean(ndim: int, x: Node, dim: Any = None, keepdim: bool = False, **others: Any) -> Node:
    _require_last(ndim, dim, keepdim, **others)
    return row_mean(x)


def _var(
    ndim: int,
    x: Node,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: Any = None,
) -> Node:
    _require_last(ndim, dim, keepdim)
    lost = float(unbiased) if correction is None else correction
    return row_sum((x - row_mean(x)) ** 2) * (1 / (COUNT - lost))


def _root(square: Node) -> Node:
    """As in torch, the derivative at zero is zero."""
    return where(square.equals(0), 0, Node("sqrt", square))


def _norm(
    ndim: int, x: Node, p: Any = 2, dim: Any = None, keepdim: bool = False, **others: Any
) -> Node:
    if others.pop("ord", p) not in (2, "fro", None):
        raise TypeError("It is not the Euclidean norm.")
    return _root(_sum(ndim, x * x, dim, keepdim, **others))


def _normalize(
    ndim: int, x: Node, p: Any = 2, dim: Any = 1, eps: Any = 1e-12, out: Any = None
) -> Node:
    return x * (1 / Node("clamp_min", _norm(ndim, x, p, dim, True, out=out), eps))


def _rms_norm(
    ndim: int, x: Node, normalized_shape: Any, weight: Node | None = None, eps: Any = None
) -> Node:
    _require_last(ndim, -len(normalized_shape))
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    normal = x * (1 / Node("sqrt", row_mean(x * x) + eps))
    return normal if weight is None else normal * weight


def _layer_norm(
    ndim: int,
    x: Node,
    normalized_shape: Any,
    weight: Node | None = None,
    bias: Node | None = None,
    eps: Any = 1e-5,
) -> Node:
    scaled = _rms_norm(ndim, x - row_mean(x), normalized_shape, weight, eps)
    return scaled if bias is None else scaled + bias


def _std(*args: Any, **kwargs: Any) -> Node:
    return _root(_var(*args, **kwargs))


_SPELLINGS: dict[Callable[..., Node], list[Any]] = {
    _sum: [torch.sum, Tensor.sum],
    _mean: [torch.mean, Tensor.mean],
    _var: [torch.var, Tensor.var],
    _std: [torch.std, Tensor.std],
    _norm: [torch.norm, Tensor.norm, torch.linalg.norm, torch.linalg.vector_norm],
    _normalize: [F.normalize],
    _rms_norm: [torch.rms_norm, F.rms_norm],
    _layer_norm: [torch.layer_norm, F.layer_norm],
}
REDUCTIONS = {func: graph for graph, functions in _SPELLINGS.items() for func in functions}
