"""Giving a weight's gradient the weight's own strides. With any others, autograd would copy it."""

from collections.abc import Callable

from torch import Tensor


def is_transposed(matrix: Tensor) -> bool:
    """Whether a matrix, or each of a stack of matrices, is stored by columns."""
    return matrix.stride(-1) != 1


def weight_gradient(
    product: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor, transposed: bool
) -> Tensor:
    """a.T @ b, stored by columns if `transposed`. `product(a, b)` gives it stored by rows."""
    return product(b, a).mT if transposed else product(a, b)
