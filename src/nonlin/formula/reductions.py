"""torch's reductions and norms along the last dimension, as graphs.

Each function in `ALONG_ROWS` takes the input's ndim (0 if unknown) and then torch's own arguments,
with nodes in place of tensors and variable numbers. It raises TypeError for a call that no row
kernel can compute.
"""

from collections.abc import Callable
from typing import Any

import torch

from nonlin.formula.graph import REDUCTIONS, Node, is_nan, walk, where

# The number of columns. It is the last variable of each formula that a row kernel runs.
COUNT = Node("parameter", value="row_length")


def row_sum(term: Node, *condition: Node) -> Node:
    """The sum of a row. A kernel may skip it for rows where the optional condition is false."""
    return Node("row_sum", term, *condition)


def row_mean(term: Node, *condition: Node) -> Node:
    return row_sum(term, *condition) * (1 / COUNT)


def row_max(term: Node, *condition: Node) -> Node:
    """The largest element that is not NaN."""
    return Node("row_max", term, *condition)


def _require_last(ndim: int, dim: Any, keepdim: bool = True, **others: Any) -> None:
    if not keepdim or dim not in (-1, ndim - 1, (-1,), [-1], (ndim - 1,)):
        raise TypeError("Pass dim=-1 and keepdim=True: only the last dimension can be reduced.")
    if any(value not in (None, torch.float32) for value in others.values()):
        raise TypeError("Do not pass out=, or a dtype other than float32.")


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
    correction = float(unbiased) if correction is None else correction
    return row_sum((x - row_mean(x)) ** 2) * (1 / (COUNT - correction))


def _safe_sqrt(square: Node) -> Node:
    """As in torch, the derivative at zero is zero."""
    return where(square.equals(0), 0, Node("sqrt", square))


def _norm(
    ndim: int, x: Node, p: Any = 2, dim: Any = None, keepdim: bool = False, **others: Any
) -> Node:
    if others.pop("ord", p) not in (2, "fro", None):
        raise TypeError("Only the Euclidean norm (p=2) is supported.")
    return _safe_sqrt(_sum(ndim, x * x, dim, keepdim, **others))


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
    return _safe_sqrt(_var(*args, **kwargs))


def _amax(ndim: int, x: Node, dim: Any = None, keepdim: bool = False) -> Node:
    _require_last(ndim, dim, keepdim)
    return row_max(x) + row_sum(where(is_nan(x), x, 0))


def _softmax(ndim: int, x: Node, dim: Any = None, _stacklevel: int = 3, dtype: Any = None) -> Node:
    _require_last(ndim, dim, dtype=dtype)
    terms = Node("exp", x - Node("detach", row_max(x)))
    return terms * (1 / row_sum(terms))


# Keyed by torch's function names.
ALONG_ROWS: dict[str, Callable[..., Node]] = {
    "sum": _sum,
    "mean": _mean,
    "var": _var,
    "std": _std,
    "amax": _amax,
    **dict.fromkeys(("norm", "linalg_norm", "linalg_vector_norm"), _norm),
    "normalize": _normalize,
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
    "softmax": _softmax,
    # The names in a formula's text.
    "row_sum": lambda ndim, term: row_sum(term),
    "row_max": lambda ndim, term: row_max(term),
}


def varies_along_rows(node: Node) -> bool:
    """False for a number, a parameter, and the result of a reduction."""
    nodes = walk([node], stop=lambda each: each.op in REDUCTIONS)
    return any(each.op == "input" for each in nodes)
