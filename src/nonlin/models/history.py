"""A deferred tensor's own `grad_fn`, for C++ code that takes the tensor without a mode's knowledge.

Its backward makes the calls again. Usually it is dropped unused, when the tensor becomes real.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nonlin import internals
from nonlin.models import patches
from nonlin.models.meta import Kind
from nonlin.models.operators import call_with
from nonlin.models.state import State
from nonlin.ops.guard import direct_apply, version
from nonlin.ops.rowwise import gradients_of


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


class History:
    """How to differentiate a call: by making it again, from its `inputs`.

    Those are real tensors. With `start`, the first is the shell that stands for that earlier call.
    """

    def __init__(self, call: Any, inputs: Sequence[Tensor], start: Call | None = None) -> None:
        self.call, self.inputs, self.start = call, inputs, start
        self.versions = self._versions()

    def gradients(self, needed: Sequence[bool], grad_output: Tensor) -> list[Tensor | None]:
        if self.versions != self._versions():
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation: the input of a call that nonlin.accelerate had deferred"
            )
        keys, values = list(map(id, self.inputs)), list(self.inputs)
        if self.start is not None:
            keys[0], values[0] = id(self.start), self.start.result({})

        def rerun(*given: Tensor) -> Tensor:
            return self.call.result(dict(zip(keys, given, strict=True)))

        return gradients_of(rerun, values, needed, grad_output)

    def _versions(self) -> list[int]:
        real = self.inputs if self.start is None else self.inputs[1:]
        return [0 if each.is_inference() else version(each) for each in real]


class DeferredCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: tuple[Tensor, History], *inputs: Tensor) -> Tensor:
        tensor, ctx.history = work
        ctx.set_materialize_grads(False)
        return tensor

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        history, needed = ctx.history, ctx.needs_input_grad[1:]
        if not internals.keeps_graph():
            ctx.history = None
        if grad_output is None:
            return None, *[None] * len(needed)
        if history is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Specify retain_graph=True."
            )
        return None, *history.gradients(needed, grad_output)


def with_history(tensor: Tensor, history: History) -> Any:
    return _record((tensor, history), *history.inputs)


class Shell:
    """A tensor with such a history and no values yet, for a result that a fused loss has skipped.

    The loss leads to its `grad_fn`, and the result takes its place once it is computed.
    """

    def __init__(self, kind: Kind, history: History) -> None:
        dtype, shape, _, _, device = kind
        empty = torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=device)
        self.tensor: Tensor = with_history(empty, history)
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
        """In backward: whether the user's code may want its gradient. An edit hides older hooks."""
        may_want = patches.has_hooks(self.tensor) or version(self.tensor) > 0
        return self.is_filled and (may_want or not internals.is_full_backward())


_record: Any = direct_apply(DeferredCall)
