"""The `grad_fn` of a deferred tensor, for C++ code that takes the tensor without a mode seeing it.

Its backward reruns the deferred calls. Usually it is dropped unused, when the tensor is computed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nonlin import internals
from nonlin.models import patches
from nonlin.models.meta import TensorSpec
from nonlin.models.operators import call_with
from nonlin.models.state import State
from nonlin.ops.guard import direct_apply, version
from nonlin.ops.rowwise import gradients_of


@dataclass(slots=True)
class RecordedCall:
    """A call that can be rerun. An argument may be another one. It never keeps a result alive."""

    func: Any
    arguments: list[Any]
    names: Sequence[str]
    inplace: bool
    state: State

    def result(self, known: dict[int, Tensor]) -> Tensor:
        """Run the call. `known` maps the ids of leaves and earlier calls to the tensors to use."""
        if id(self) not in known:
            given = [
                each.result(known) if type(each) is RecordedCall else known.get(id(each), each)
                for each in self.arguments
            ]
            given[0] = given[0].clone() if self.inplace else given[0]
            with self.state.autocasting():
                known[id(self)] = call_with(self.func, given, self.names)
        return known[id(self)]


class History:
    """Differentiates a call by rerunning it on `inputs`, which are real tensors.

    If `start` is given, the first input is the placeholder for the result of that earlier call.
    """

    def __init__(
        self, call: Any, inputs: Sequence[Tensor], start: RecordedCall | None = None
    ) -> None:
        self.call, self.inputs, self.start = call, inputs, start
        self.versions = self._versions()

    def gradients(
        self, needs_input_grad: Sequence[bool], grad_output: Tensor
    ) -> list[Tensor | None]:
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

        return gradients_of(rerun, values, needs_input_grad, grad_output)

    def _versions(self) -> list[int]:
        real = self.inputs if self.start is None else self.inputs[1:]
        return [0 if each.is_inference() else version(each) for each in real]


class DeferredCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, non_tensors: tuple[Tensor, History], *inputs: Tensor) -> Tensor:
        tensor, ctx.history = non_tensors
        ctx.set_materialize_grads(False)
        return tensor

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        history, needs_input_grad = ctx.history, ctx.needs_input_grad[1:]
        if not internals.keeps_graph():
            ctx.history = None
        if grad_output is None:
            return None, *[None] * len(needs_input_grad)
        if history is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Specify retain_graph=True."
            )
        return None, *history.gradients(needs_input_grad, grad_output)


def with_history(tensor: Tensor, history: History) -> Any:
    """Give the tensor a `grad_fn` whose backward uses `history`."""
    return _record((tensor, history), *history.inputs)


class Placeholder:
    """A tensor with a `History` and no values, for a result that a fused loss has skipped.

    The loss is connected to its `grad_fn`. If the result is computed later, it takes over that
    node.
    """

    def __init__(self, spec: TensorSpec, history: History) -> None:
        dtype, shape, _, _, device = spec
        empty = torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=device)
        self.tensor: Tensor = with_history(empty, history)
        self.is_filled = False

    def filled(self, values: Tensor, holder: Tensor | None) -> Tensor:
        """The tensor, now with these values. `holder` is the user's object that will become it."""
        tensor = self.tensor
        tensor.data = values.detach()
        if holder is not None:
            self.tensor, self.is_filled = holder, True
        return tensor

    @property
    def grad_is_observed(self) -> bool:
        """In backward: whether user code may want this tensor's gradient.

        An in-place edit hides the hooks that were registered before it, so an edit counts too.
        """
        may_want = patches.has_hooks(self.tensor) or version(self.tensor) > 0
        return self.is_filled and (may_want or not internals.is_full_backward())


_record: Any = direct_apply(DeferredCall)
