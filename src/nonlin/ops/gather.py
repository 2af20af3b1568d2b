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
        self, values: Sequence[Any], wanted: tuple[bool, ...], incoming: Tensor
    ) -> Plan:
        return lambda tensors, numbers: self.gradients_in_torch(tensors, wanted, tensors[-1])

    def gradients_in_torch(
        self, values: Sequence[Any], wanted: tuple[bool, ...], incoming: Tensor
    ) -> Any:
        zeros = incoming.new_zeros(self.rows, incoming.shape[1])
        return [zeros.index_put_((values[1],), incoming, accumulate=True)]
