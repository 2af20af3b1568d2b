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

import torch
from torch import Tensor
from torch.overrides import enable_reentrant_dispatch

from nonlin import internals
from nonlin.internals import tree_map_only
from nonlin.models import snapshots
from nonlin.models.effects import METADATA
from nonlin.models.history import Call, History, Shell, with_history
from nonlin.models.meta import Kind, Meta
from nonlin.models.operators import call_with
from nonlin.models.state import State
from nonlin.ops.guard import never_compiled, version

_serials = itertools.count()
_serial = attrgetter("serial")


class Owner(Protocol):
    """What an Expr and the rules need of the mode."""

    state: State

    def compute(self, expr: Expr) -> Tensor: ...

    def resume(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any: ...

    def saving(self, inputs: Sequence[Any], is_kernel: bool = ...) -> AbstractContextManager: ...

    def costs_nothing_to_save(self, tensor: Tensor) -> bool: ...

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
    # Its real operands, each with its version counter at the time of the call.
    versions: tuple[tuple[Tensor, int], ...] = ()
    # Whether it is a view or has one, so that a write has to reach real memory.
    is_aliased = False
    # Whether a fused loss has gone past it and, if it needs a gradient, what stands for it there.
    has_loss = False
    shell: Shell | None = None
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
            elif not each.is_inference():
                self.versions += ((each, version(each)),)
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
            self.call: Call | None = Call(
                self.func, given, self.names, self.meta.inplace, self.state
            )

    @property
    def is_reachable(self) -> bool:
        return self.deferred() is not None

    @property
    def is_sealed(self) -> bool:
        """Whether it waits only for snapshots, so that it may wait for ever."""
        return self.tensor is None and all(map(snapshots.is_snapshot, self.leaves.values()))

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
        internals.forbid_address(tensor)
        if requires_grad and self.state.grad_enabled:
            tensor = with_history(tensor, History(self.call, [*self.leaves.values()]))
        if into is not None:
            internals.swap_contents(into, tensor)
            tensor.nonlin_expr, into.nonlin_expr.deferred, tensor = into.nonlin_expr, _nothing, into
        tensor.nonlin_expr, self.deferred = self, weakref.ref(tensor)
        return tensor

    def refresh(self) -> None:
        """Let go of all that only calls which have run since were waiting for."""
        leaves = self.leaves.keys()
        for expr in self.graph():
            expr.summarise()
        if self.state.grad_enabled and leaves != self.leaves.keys():
            with torch.inference_mode(False), torch.enable_grad():
                self.defer(into=self.deferred())

    def finish(self, result: Tensor) -> Tensor:
        """The call has given this result."""
        held = self.deferred()
        if self.shell is not None:
            result, self.shell = self.shell.filled(result, held), None
        if held is None:
            self.is_private = not self.is_aliased
        else:
            internals.swap_contents(held, result)
            held.__class__, result.__class__ = Tensor, Deferred  # type: ignore[assignment]
            # What is left may still be held by C++, as by the wrapper that vmap makes.
            result.__dict__["nonlin_expr"], result = held.__dict__.pop("nonlin_expr"), held
        self.tensor, self.deferred, self.versions = result, _nothing, ()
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

    nonlin_expr: Expr

    # FSDP and DDP use these on each output. Logits that a loss has skipped answer without values.

    @property
    def _base(self) -> Tensor | None:  # type: ignore[override]
        return (
            None
            if self.nonlin_expr.shell and not self.nonlin_expr.meta.is_view
            else computed(self)._base
        )

    @property
    def grad_fn(self) -> Any:  # type: ignore[override]
        shell = self.nonlin_expr.shell
        return (shell.tensor if shell else computed(self)).grad_fn

    def register_hook(self, hook: Callable[..., Any]) -> Any:
        shell, owner = self.nonlin_expr.shell, getattr(hook, "__module__", None) or ""
        if shell and owner.startswith("torch.distributed.fsdp"):  # It ignores the gradient.
            return shell.tensor.register_hook(hook)
        return computed(self).register_hook(hook)

    def as_subclass(self, cls: Any) -> Any:
        return computed(self).as_subclass(cls)

    @classmethod
    @never_compiled(with_callees=True)
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in METADATA:
            with internals.without_subclasses():
                return func(*args, **kwargs or {})
        for each in args[:2]:  # Logits may go on waiting, for a loss that the user computes.
            if type(each) is cls and each.nonlin_expr.is_sealed:
                if (result := each.nonlin_expr.owner.resume(func, args, kwargs or {})) is not None:
                    return result
                break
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
    return tensor.nonlin_expr.compute() if type(tensor) is Deferred else tensor
