"""The rules that give a model's calls to kernels. Each has a file.

docs/architecture.md says how to add one.
"""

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

# Fusions are tried in order when a deferred result is needed. Each takes the pending `Expr`, and
# returns the real result or None. If all return None, the call runs unfused, and each pending
# operand is evaluated in the same way. `formula.fuse` takes any formula, so specific rules precede
# it.
FUSIONS: tuple[Callable[[Expr], Tensor | None], ...] = (
    sparse.fuse,
    projection.fuse,
    dropout.fuse,
    norm.fuse,
    residual.fuse,
    formula.fuse,
)

# Replacements run when the torch function is called. Each takes the mode and the call's arguments,
# which may be `Deferred` tensors, and returns the result, or None to let torch run the call.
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
