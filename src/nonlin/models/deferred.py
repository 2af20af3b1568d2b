"""`Expr`, a call that has not run yet, and `Deferred`, the tensor that stands in for its result.

When the call runs, that same Python object becomes the ordinary result tensor.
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
from nonlin.models.history import History, Placeholder, RecordedCall, with_history
from nonlin.models.meta import Meta, TensorSpec
from nonlin.models.operators import call_with
from nonlin.models.state import State
from nonlin.models.thresholds import Category
from nonlin.ops.guard import never_compiled, version

_serials = itertools.count()
_serial = attrgetter("serial")


class Mode(Protocol):
    """The part of `FusionMode` that an Expr and the rules use."""

    state: State
    # Whether dropout may be replaced.
    dropout: bool
    # The results of `unbind` for each stack of expert weights, by index.
    unbound: dict[Any, dict[int, Tensor]]

    def defer(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """Defer a call and return its `Deferred` tensor, or None if torch has to run it now."""

    def run(self, func: Any, args: Any, kwargs: dict[str, Any], is_kernel: bool = False) -> Any:
        """Run a call now, after computing its arguments and the pending calls it could affect."""

    def compute(self, expr: Expr) -> Tensor:
        """Evaluate a pending call in the thread state in which it was deferred."""

    def resume(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Handle a call on logits after the model has returned. None if it needs their values."""

    def refresh(self) -> None:
        """Call `Expr.refresh` on every pending call."""

    def recomputing(self, inputs: Sequence[Any], is_kernel: bool = False) -> AbstractContextManager:
        """A context for an operation on `inputs`: kernel outputs are recomputed instead of saved.

        `is_kernel` says that the operation is a kernel, whose own output may be recomputed later.
        """

    def costs_nothing_to_save(self, tensor: Tensor) -> bool:
        """Whether the tensor is already saved for backward, or can be recomputed there."""

    def report_kernel(
        self,
        calls: Sequence[Expr],
        name: str | Callable[[], str],
        reason: str,
        category: Category = Category.FORMULA,
    ) -> None:
        """Add a kernel that replaced `calls` to the report, if one is being recorded.

        With no calls, it is listed under the running module. Pass a costly name as a function.
        """


def _dead_reference() -> None:
    """Behaves like a weak reference whose object has been freed."""


class Expr:
    """One deferred call of `func`, which is the function as a `TorchFunctionMode` receives it.

    `arguments` has the positional arguments and then the values of the keywords in `names`. A
    deferred tensor among them is replaced by its Expr. `operands` has only the tensors and Exprs.
    `meta` describes the result. An Expr is pending until it has been computed.
    """

    # The result, once the call has run. The arguments are then released.
    tensor: Tensor | None = None
    # Whether user code never had the result, and so cannot write to it.
    is_private = False
    # A weak reference to the tensor that user code holds in place of the result.
    deferred: Callable[[], Deferred | None] = staticmethod(_dead_reference)
    # The path of the module that made the call, if a report is being recorded.
    path = ""
    # How many times deferred calls have taken the result as an operand.
    users = 0
    # The real operands, each with its version counter at the time of the call.
    versions: tuple[tuple[Tensor, int], ...] = ()
    # Whether the result is a view or has one. An in-place call on it then cannot be deferred.
    is_aliased = False
    # Whether a fused loss has skipped this result, and the placeholder that then holds its grad_fn.
    has_loss = False
    placeholder: Placeholder | None = None
    # The real tensors that this call and its pending operands read, by id.
    leaves: dict[int, Tensor]

    def __init__(
        self,
        mode: Mode,
        func: Any,
        arguments: list[Any],
        names: tuple[str, ...],
        operands: list[Any],
        meta: Meta,
    ) -> None:
        self.mode, self.state, self.serial = mode, mode.state, next(_serials)
        self.func, self.arguments, self.names = func, arguments, names
        self.operands, self.meta = operands, meta
        # An in-place call on a deferred tensor writes nothing: the tensor gets a new Expr.
        self.writes_real_tensor = meta.inplace and type(arguments[0]) is not Expr
        for each in operands:
            if type(each) is Expr:
                each.users += 1
            elif not each.is_inference():
                self.versions += ((each, version(each)),)
        self.update_dependencies()

    def update_dependencies(self) -> None:
        """Derive `leaves`, `depth`, `projections` and `call` from the operands."""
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
        # The most pending calls, and the most pending projections, on any path to this call.
        self.depth: int = depth + 1
        self.projections: int = projections + self.meta.is_projection
        if self.state.grad_enabled:
            given = [
                (each.call if each.tensor is None else each.tensor) if type(each) is Expr else each
                for each in self.arguments
            ]
            self.call: RecordedCall | None = RecordedCall(
                self.func, given, self.names, self.meta.inplace, self.state
            )

    @property
    def is_reachable(self) -> bool:
        """Whether user code still holds the deferred result."""
        return self.deferred() is not None

    @property
    def reads_only_snapshots(self) -> bool:
        """Whether no later write can affect the call, so that it may stay pending indefinitely."""
        return self.tensor is None and all(map(snapshots.is_snapshot, self.leaves.values()))

    def graph(self) -> list[Expr]:
        """This call and the pending calls that it depends on, in program order."""
        found = [self]
        if self.depth > 1:
            for expr in found:
                for each in expr.operands:
                    if type(each) is Expr and each.tensor is None and each not in found:
                        found.append(each)
            found.sort(key=_serial)
        return found

    def compute(self) -> Tensor:
        """The result. If the call is pending, it runs now."""
        return self.mode.compute(self) if self.tensor is None else self.tensor

    def values(self, start: int = 0) -> list[Any]:
        """The arguments from index `start` on, with each Expr computed."""
        return [each.compute() if type(each) is Expr else each for each in self.arguments[start:]]

    def replay(self) -> Tensor:
        """Run the call unfused, as the user's code wrote it."""
        values = self.values()
        if self.meta.inplace and not self.writes_real_tensor and self.arguments[0].users > 1:
            values[0] = values[0].clone()  # Other calls still need the old values.
        with self.mode.recomputing(values):
            return call_with(self.func, values, self.names)

    def running_kernel(self, inputs: Sequence[Any]) -> AbstractContextManager:
        """The context in which a rule runs its kernel on `inputs`. See `Mode.recomputing`."""
        return self.mode.recomputing(inputs, is_kernel=self.state.hooks is not None)

    def defer(self, into: Deferred | None = None) -> Deferred:
        """Make the `Deferred` tensor for the result. An in-place call reuses `into`."""
        dtype, shape, strides, requires_grad, device = self.meta.result
        tensor = internals.wrapper_tensor(Deferred, shape, strides, dtype=dtype, device=device)
        internals.forbid_address(tensor)
        if requires_grad and self.state.grad_enabled:
            tensor = with_history(tensor, History(self.call, [*self.leaves.values()]))
        if into is not None:
            internals.swap_contents(into, tensor)
            tensor.nonlin_expr, into.nonlin_expr.deferred = into.nonlin_expr, _dead_reference
            tensor = into
        tensor.nonlin_expr, self.deferred = self, weakref.ref(tensor)
        return tensor

    def refresh(self) -> None:
        """Release the tensors that were needed only by calls that have run since."""
        leaves = self.leaves.keys()
        for expr in self.graph():
            expr.update_dependencies()
        if self.state.grad_enabled and leaves != self.leaves.keys():
            with torch.inference_mode(False), torch.enable_grad():
                self.defer(into=self.deferred())

    def finish(self, result: Tensor) -> Tensor:
        """Store the result, and turn the user's `Deferred` object into it."""
        held = self.deferred()
        if self.placeholder is not None:
            result, self.placeholder = self.placeholder.filled(result, held), None
        if held is None:
            self.is_private = not self.is_aliased
        else:
            internals.swap_contents(held, result)
            held.__class__, result.__class__ = Tensor, Deferred  # type: ignore[assignment]
            # C++ may still hold the old tensor, for example in the wrapper that vmap makes.
            result.__dict__["nonlin_expr"], result = held.__dict__.pop("nonlin_expr"), held
        self.tensor, self.deferred, self.versions = result, _dead_reference, ()
        self.arguments = self.operands = self.leaves = self.call = None  # type: ignore[assignment]
        return result


def is_pending(operand: object) -> bool:
    """Whether the operand is an Expr that has not been computed."""
    return type(operand) is Expr and operand.tensor is None


def identity(operand: Any) -> int:
    """An id that is the same for a computed Expr and for its result."""
    return id(operand.tensor if type(operand) is Expr and operand.tensor is not None else operand)


def spec_of(operand: Expr | Tensor) -> TensorSpec:
    return operand.meta.result if isinstance(operand, Expr) else TensorSpec.of(operand)


class Deferred(Tensor):
    """A tensor without storage. Using its values computes it, under any mode and in any thread."""

    nonlin_expr: Expr

    # FSDP and DDP call the next three on each output. They must not compute skipped logits.

    @property
    def _base(self) -> Tensor | None:  # type: ignore[override]
        expr = self.nonlin_expr
        return None if expr.placeholder and not expr.meta.is_view else computed(self)._base

    @property
    def grad_fn(self) -> Any:  # type: ignore[override]
        placeholder = self.nonlin_expr.placeholder
        return (placeholder.tensor if placeholder else computed(self)).grad_fn

    def register_hook(self, hook: Callable[..., Any]) -> Any:
        placeholder, source = self.nonlin_expr.placeholder, getattr(hook, "__module__", None) or ""
        # FSDP's hook ignores the gradient.
        if placeholder and source.startswith("torch.distributed.fsdp"):
            return placeholder.tensor.register_hook(hook)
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
        for each in args[:2]:  # Logits may stay deferred until user code computes a loss from them.
            if type(each) is cls and each.nonlin_expr.reads_only_snapshots:
                if (result := each.nonlin_expr.mode.resume(func, args, kwargs or {})) is not None:
                    return result
                break
        args, kwargs = tree_map_only(cls, computed, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Reached only from C++, after autograd has recorded the operation on the `History`."""
        with enable_reentrant_dispatch():
            args, kwargs = tree_map_only(cls, computed, (args, kwargs or {}))
        return func(*args, **kwargs)


def computed(tensor: Any) -> Any:
    """The real tensor for a `Deferred`. Any other value is returned as it is."""
    return tensor.nonlin_expr.compute() if type(tensor) is Deferred else tensor
