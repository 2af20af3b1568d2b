"""Indexing the rows of a matrix, with an autograd node from which the output can be recomputed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from nonlin.kernels.launcher import Plan
from nonlin.ops.calls import Call, Saves


def gather(source: Tensor, indices: Tensor) -> Tensor:
    """`source[indices]`. As in torch, only the indices are saved."""
    operation: Any = _Gather(len(source))
    return Call(operation, (source, indices)).apply((source, indices), ())


class _Gather(NamedTuple):
    """An `Operation` without a formula or a gradient plan, since no kernel takes int64 indices."""

    rows: int

    def saves(self, values: Sequence[Any]) -> Saves:
        return "nothing"

    def plan(self, values: Sequence[Any]) -> Plan:
        return lambda tensors, numbers: (tensors[0][tensors[1]],)

    def gradients_in_torch(
        self, values: Sequence[Any], needs_input_grad: tuple[bool, ...], grad_output: Tensor
    ) -> Any:
        zeros = grad_output.new_zeros(self.rows, grad_output.shape[1])
        return [zeros.index_put_((values[1],), grad_output, accumulate=True)]
