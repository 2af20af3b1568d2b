"""A linear layer fused with its activation."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from nonlin.activations.activation import Activation
from nonlin.activations.registry import get
from nonlin.ops.linear import Applied, Projection, evaluate, fits_epilogue, operator, projection_of


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """activation(input @ weight.T + bias), where the first three arguments are `F.linear`'s.

    Args:
        activation: A name, a formula's text or an `Activation`, which is applied to each tile of
            the product while it is in the cache. Any other function is called on the result.
    """
    function = get(activation) if isinstance(activation, str) else activation
    projection: Projection | None = projection_of(input, weight, bias)
    if projection is not None and isinstance(function, Activation) and (bound := function.bound()):
        formula, values = bound
        if fits_epilogue(formula, values, projection.shape):
            return evaluate(Applied(formula, (projection, *values)))
    project: Any = operator.linear if operator.is_faster(input, weight, bias) else F.linear
    result = project(input, weight, bias) if projection is None else evaluate(projection)
    return result if function is None else function(result)
