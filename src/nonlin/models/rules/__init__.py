"""What `accelerate` does with the calls that it follows. Each rule has a file."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nonlin import internals
from nonlin.activations.random import dropouts
from nonlin.models.deferred import Expr
from nonlin.models.rules import (
    attention,
    channel_norms,
    dropout,
    experts,
    formula,
    loss,
    norm,
    projection,
    residual,
    sparse,
    synonyms,
)

# When a deferred result is needed, these are tried in order. Each gives the result from a kernel,
# or None. If all give None, the call runs as it was written, on operands computed the same way.
FUSIONS: tuple[Callable[[Expr], Tensor | None], ...] = (
    sparse.fuse,
    projection.fuse,
    dropout.fuse,
    norm.fuse,
    residual.fuse,
    formula.fuse,
)

# These get the mode and a call's arguments as it is made. Each gives the result, or None.
REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    F.dropout: dropout.replace,
    torch.dropout: dropout.replace_builtin,
    dropouts: dropout.replace_own,
    F.scaled_dot_product_attention: attention.replace,
    F.linear: projection.replace_linear,
    torch.addmm: projection.replace_addmm,
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), projection.replace_matmul),
    Tensor.__getitem__: experts.getitem,
    internals.grouped_mm: experts.grouped_mm,
    F.batch_norm: channel_norms.batch_norm,
    F.group_norm: channel_norms.group_norm,
    F.layer_norm: norm.replace,
    F.cross_entropy: loss.replace,
    Tensor.type_as: synonyms.type_as,
    torch.var_mean: synonyms.var_mean,
    torch.prelu: synonyms.prelu,
}
