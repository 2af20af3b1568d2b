"""A deferred tensor's own `grad_fn`, for C++ code that takes the tensor without a mode's knowledge.

Its backward makes the calls again. Usually it is dropped unused, when the tensor becomes real.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nonlin.models.operators import call_with
from nonlin.ops.guard import direct_apply, version
from nonlin.ops.rowwise import by_autograd


@dataclass(slots=True)
class Call:
    """An argument may be another Call. Unlike an Expr, it never keeps a result alive."""

    func: Any
    arguments: list[Any]
    names: Sequence[str]
    inplace: bool

    def result(self, known: dict[int, Tensor]) -> Tensor:
        """`known` has, by identity, the tensors to use for the leaves."""
        if id(self) not in known:
            given = [
                each.result(known) if type(each) is Call else known.get(id(each), each)
                for each in self.arguments
            ]
            given[0] = given[0].clone() if self.inplace else given[0]
            known[id(self)] = call_with(self.func, given, self.names)
        return known[id(self)]


class DeferredCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: Any, *leaves: Tensor) -> Tensor:
        tensor, ctx.call, ctx.state = work
        ctx.leaves, ctx.versions = leaves, _versions(leaves)
        return tensor

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.versions != _versions(ctx.leaves):
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation: the input of a call that nonlin.accelerate had deferred"
            )

        def rerun(*leaves: Tensor) -> Tensor:
            with ctx.state.autocasting():
                return ctx.call.result(dict(zip(map(id, ctx.leaves), leaves, strict=True)))

        needed = ctx.needs_input_grad[1:]
        found = iter(by_autograd(rerun)(ctx.leaves, needed, grad_output))
        return None, *[next(found) if each else None for each in needed]


def _versions(tensors: Sequence[Tensor]) -> list[int]:
    return [0 if each.is_inference() else version(each) for each in tensors]


with_history: Any = direct_apply(DeferredCall)
