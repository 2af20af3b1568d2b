"""Picking rows of a matrix, with a node from which the result can be recomputed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from nonlin.formula import Formula
from nonlin.formula.formula import X
from nonlin.kernels.launcher import Plan
from nonlin.ops.calls import Call, Reads


def gather(source: Tensor, indices: Tensor) -> Tensor:
    """`source[indices]`. Like torch's, it saves the indices alone."""
    return Call(_Gather(len(source)), (source, indices)).apply((source, indices), ())


class _Gather(NamedTuple):
    rows: int
    formula: Formula = Formula([X], [X])

    def reads(self, values: Sequence[Any]) -> Reads:
        return "nothing"

    def plan(self, values: Sequence[Any]) -> Plan:
        return lambda tensors, numbers: (tensors[0][tensors[1]],)

    def gradient_plan(
        self, values: Sequence[Any], needs_input_grad: tuple[bool, ...], grad_output: Tensor
    ) -> Plan:
        return lambda tensors, numbers: self.gradients_in_torch(
            tensors, needs_input_grad, tensors[-1]
        )

    def gradients_in_torch(
        self, values: Sequence[Any], needs_input_grad: tuple[bool, ...], grad_output: Tensor
    ) -> Any:
        zeros = grad_output.new_zeros(self.rows, grad_output.shape[1])
        return [zeros.index_put_((values[1],), grad_output, accumulate=True)]
