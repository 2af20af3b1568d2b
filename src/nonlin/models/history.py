"""A deferred tensor's own `grad_fn`, for C++ code that takes the tensor without a mode's knowledge.

Its backward makes the calls again. Usually it is dropped unused, when the tensor becomes real.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nonlin.models import internals
from nonlin.models.meta import Kind
from nonlin.models.operators import call_with
from nonlin.models.state import State
from nonlin.ops.guard import direct_apply, version
from nonlin.ops.rowwise import by_autograd


@dataclass(slots=True)
class Call:
    """An argument may be another Call. Unlike an Expr, it never keeps a result alive."""

    func: Any
    arguments: list[Any]
    names: Sequence[str]
    inplace: bool
    state: State

    def result(self, known: dict[int, Tensor]) -> Tensor:
        """`known` has, by identity, the tensors to use for the leaves."""
        if id(self) not in known:
            given = [
                each.result(known) if type(each) is Call else known.get(id(each), each)
                for each in self.arguments
            ]
            given[0] = given[0].clone() if self.inplace else given[0]
            with self.state.autocasting():
                known[id(self)] = call_with(self.func, given, self.names)
        return known[id(self)]


class DeferredCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: Any, *leaves: Tensor) -> Tensor:
        tensor, ctx.call = work
        ctx.set_materialize_grads(False)
        ctx.leaves, ctx.versions = leaves, _versions(leaves)
        return tensor

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        call, leaves, needed = ctx.call, ctx.leaves, ctx.needs_input_grad[1:]
        if not internals.keeps_graph():
            ctx.call = ctx.leaves = None
        if grad_output is None:
            return None, *[None] * len(needed)
        if call is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Specify retain_graph=True."
            )
        if ctx.versions != _versions(leaves):
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation: the input of a call that nonlin.accelerate had deferred"
            )

        def rerun(*values: Tensor) -> Tensor:
            return call.result(dict(zip(map(id, leaves), values, strict=True)))

        found = iter(by_autograd(rerun)(leaves, needed, grad_output))
        return None, *[next(found) if each else None for each in needed]


class Shell:
    """A tensor with such a history and no values yet, for a result that a fused loss has skipped.

    The loss leads to its `grad_fn`, and the result takes its place once it is computed.
    """

    def __init__(self, kind: Kind, call: Call | None, leaves: dict[int, Tensor]) -> None:
        dtype, shape, _, _, device = kind
        empty = torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=device)
        self.tensor: Tensor = with_history((empty, call), *leaves.values())
        self.is_filled = False

    def filled(self, values: Tensor, holder: Tensor | None) -> Tensor:
        """`holder` is the user's object, which is about to get this tensor's contents."""
        tensor = self.tensor
        tensor.data = values.detach()
        if holder is not None:
            self.tensor, self.is_filled = holder, True
        return tensor

    @property
    def is_watched(self) -> bool:
        """In backward: whether the user's code may want this tensor's own gradient."""
        is_full = internals.is_full_backward()
        return self.is_filled and (internals.has_hooks(self.tensor) or not is_full)


def _versions(tensors: Sequence[Tensor]) -> list[int]:
    return [0 if each.is_inference() else version(each) for each in tensors]


with_history: Any = direct_apply(DeferredCall)
