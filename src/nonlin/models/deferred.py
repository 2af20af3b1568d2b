"""A call that has not run yet, and the tensor that the user's code holds in place of its result.

When the call runs, that same Python object becomes the ordinary tensor that it gave.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any, Protocol

from torch import Tensor
from torch.overrides import enable_reentrant_dispatch
from torch.utils._pytree import tree_map_only

from nonlin.models import internals
from nonlin.models.effects import METADATA
from nonlin.models.history import Call, with_history
from nonlin.models.meta import Kind, Meta
from nonlin.models.operators import call_with
from nonlin.models.state import State

_serials = itertools.count()
_serial = attrgetter("serial")


class Owner(Protocol):
    """What an Expr and the rules need of the mode."""

    state: State

    def compute(self, expr: Expr) -> Tensor: ...

    def saving(self, inputs: Sequence[Any], is_kernel: bool = ...) -> AbstractContextManager: ...

    def note(self, calls: Sequence[Expr], name: Callable[[], str], reason: str) -> None: ...


def _nothing() -> None:
    """What a weak reference gives when its object has gone."""


class Expr:
    """`func` of `arguments`, the last of which have `names`. Its operands are tensors or Exprs."""

    # The result, once the call has run. The arguments are then let go.
    tensor: Tensor | None = None
    # Whether no code of the user's has had the result, so that none can write into it.
    is_private = False
    # The tensor that stands for the result, as long as the user's code can reach it.
    deferred: Callable[[], Deferred | None] = staticmethod(_nothing)
    # The module that made the call, if a report is being recorded.
    path = ""
    users = 0
    leaves: dict[int, Tensor]

    def __init__(
        self,
        owner: Owner,
        func: Any,
        arguments: list[Any],
        names: tuple[str, ...],
        operands: list[Any],
        meta: Meta,
    ) -> None:
        self.owner, self.state, self.serial = owner, owner.state, next(_serials)
        self.func, self.arguments, self.names = func, arguments, names
        self.operands, self.meta = operands, meta
        # Writing into a deferred tensor only gives it another Expr.
        self.writes = meta.inplace and type(arguments[0]) is not Expr
        for each in operands:
            if type(each) is Expr:
                each.users += 1
        self.summarise()

    def summarise(self) -> None:
        """Find from the operands what the call waits for: how much, and on which real tensors."""
        leaves: dict[int, Tensor] = {}
        depth = projections = 0
        for each in self.operands:
            if type(each) is not Expr:
                leaves[id(each)] = each
            elif each.tensor is not None:
                leaves[id(each.tensor)] = each.tensor
            else:
                leaves.update(each.leaves)
                depth, projections = max(depth, each.depth), max(projections, each.projections)
        self.leaves = leaves
        # The most calls, and the most projections, that follow each other up to this one.
        self.depth: int = depth + 1
        self.projections: int = projections + self.meta.is_projection
        if self.state.grad_enabled:
            given = [
                each
                if type(each) is not Expr
                else each.call
                if each.tensor is None
                else each.tensor
                for each in self.arguments
            ]
            self.call: Call | None = Call(self.func, given, self.names, self.meta.inplace)

    @property
    def is_reachable(self) -> bool:
        return self.deferred() is not None

    def graph(self) -> list[Expr]:
        """This call and those that it waits for, in the order in which they were made."""
        found = [self]
        if self.depth > 1:
            for expr in found:
                for each in expr.operands:
                    if type(each) is Expr and each.tensor is None and each not in found:
                        found.append(each)
            found.sort(key=_serial)
        return found

    def compute(self) -> Tensor:
        return self.owner.compute(self) if self.tensor is None else self.tensor

    def values(self, start: int = 0) -> list[Any]:
        """The arguments from this index on, computed."""
        return [each.compute() if type(each) is Expr else each for each in self.arguments[start:]]

    def replay(self) -> Tensor:
        """Make the call as the user's code wrote it."""
        values = self.values()
        if self.meta.inplace and not self.writes and self.arguments[0].users > 1:
            values[0] = values[0].clone()  # Other calls still need it as it was.
        with self.owner.saving(values):
            return call_with(self.func, values, self.names)

    def defer(self, into: Deferred | None = None) -> Deferred:
        """A tensor for the result. With `into`, that object stands for it from now on."""
        dtype, shape, strides, requires_grad, device = self.meta.result
        tensor = internals.wrapper_tensor(Deferred, shape, strides, dtype=dtype, device=device)
        if requires_grad and self.state.grad_enabled:
            tensor = with_history((tensor, self.call, self.state), *self.leaves.values())
        if into is not None:
            internals.swap_contents(into, tensor)
            tensor.expr, into.expr.deferred, tensor = into.expr, _nothing, into
        tensor.expr, self.deferred = self, weakref.ref(tensor)
        return tensor

    def refresh(self) -> None:
        """Let go of all that only calls which have run since were waiting for."""
        if self.depth == 1:
            return
        leaves = self.leaves.keys()
        for expr in self.graph():
            expr.summarise()
        if self.state.grad_enabled and leaves != self.leaves.keys():
            self.defer(into=self.deferred())

    def finish(self, result: Tensor) -> Tensor:
        """The call has given this result."""
        held = self.deferred()
        if held is None:
            self.is_private = True
        else:
            internals.swap_contents(held, result)
            held.__class__, result.__class__ = Tensor, Deferred  # type: ignore[assignment]
            # What is left may still be held by C++, as by the wrapper that vmap makes.
            result.__dict__["expr"], result = held.__dict__.pop("expr"), held
        self.tensor, self.deferred = result, _nothing
        self.arguments = self.operands = self.leaves = self.call = None  # type: ignore[assignment]
        return result


def is_pending(operand: object) -> bool:
    return type(operand) is Expr and operand.tensor is None


def identity(operand: Any) -> int:
    """The same for an Expr that has run as for its result."""
    return id(operand.tensor if type(operand) is Expr and operand.tensor is not None else operand)


def kind_of(operand: Expr | Tensor) -> Kind:
    return operand.meta.result if isinstance(operand, Expr) else Kind.of(operand)


class Deferred(Tensor):
    """Whatever needs its values computes them, under any mode or none, and from any thread."""

    expr: Expr

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in METADATA:
            with internals.without_subclasses():
                return func(*args, **kwargs or {})
        args, kwargs = tree_map_only(cls, computed, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Reached from C++ alone, after autograd has recorded the operation on its history."""
        with enable_reentrant_dispatch():
            args, kwargs = tree_map_only(cls, computed, (args, kwargs or {}))
        return func(*args, **kwargs)


def computed(tensor: Any) -> Any:
    return tensor.expr.compute() if type(tensor) is Deferred else tensor
