"""The `TorchFunctionMode` that sees each torch call of a forward pass, and defers what it can."""

import traceback
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from nonlin import internals
from nonlin.internals import without_subclasses, without_torch_function
from nonlin.models import logits, patches, thresholds, views
from nonlin.models.deferred import Deferred, Expr, computed, is_pending
from nonlin.models.effects import (
    EXPOSES_MEMORY,
    MAKES_ARRAY,
    METADATA,
    READS_ADDRESS,
    READS_ONLY,
    RUNS_BACKWARD,
)
from nonlin.models.evaluation import calls_to_compute_now, evaluate, require_unchanged
from nonlin.models.operators import DEFERRABLE
from nonlin.models.parsing import parse
from nonlin.models.recording import RECORDER
from nonlin.models.rules import REPLACEMENTS, projection
from nonlin.models.state import State, settings_now
from nonlin.models.thresholds import Category
from nonlin.ops import guard, recompute
from nonlin.ops.dispatch_cache import OPEN_MODES, DispatchCache
from nonlin.ops.guard import never_compiled
from nonlin.ops.observing import is_observed

# Each call that is not deferred checks all pending calls, so their number is limited.
_MAX_PENDING = 16
_HANDLED = DEFERRABLE | set(REPLACEMENTS)
_FORMULAS = DEFERRABLE - set(REPLACEMENTS)
_NO_CONTEXT = nullcontext()

# Finished modes. Each stays alive while its logits are deferred.
_finished: "weakref.WeakSet[FusionMode]" = weakref.WeakSet()


class FusionMode(TorchFunctionMode):
    """The mode for one call of an accelerated module. Only deferred logits outlive the call.

    Inside a checkpoint or an `autograd.Function` that the module's code enters, it defers nothing:
    that code may run again in backward, without this mode, and must do the same both times.

    `deferred.Mode` documents the methods that rules call.
    """

    def __init__(self, dropout: bool, defers: bool = True) -> None:
        super().__init__()
        self.dropout, self.defers, self.recorder = dropout, defers, RECORDER.get()
        # All pending calls share this state. It is read again whenever a setting has changed.
        self.state = State(*settings_now())
        self._hooks, self._since = self.state.hooks, internals.next_sequence_nr()
        self._functions_entered = 0
        # Storages that this call has shared with an array, which may write to them undetected.
        self._shared: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._pending: list[weakref.ref[Deferred]] = []
        self.unbound: dict[Any, dict[int, Tensor]] = {}
        # The state of the calls that are being computed now, if any.
        self._computing: State | None = None
        self._has_finished = False

    @property
    def is_active(self) -> bool:
        """False inside an `autograd.Function`, a checkpoint or other saved-tensor hooks."""
        return not self._functions_entered and guard.saved_tensor_hooks() == self._hooks

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():
            return func(*args, **kwargs)
        if func in METADATA:
            with without_subclasses() if Deferred in types else _NO_CONTEXT:
                return func(*args, **kwargs)
        if func in _FORMULAS and not (self._pending or Deferred in types) and _is_small(args):
            return func(*args, **kwargs)
        if (
            func in _HANDLED
            or type(func) is DispatchCache
            or (func in views.VIEWS and Deferred in types)
        ):
            with without_torch_function():
                if (result := self._handle(func, args, kwargs)) is not None:
                    return result
        return self.run(func, args, kwargs, type(func) is DispatchCache)

    def resume(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self._has_finished or (func not in _HANDLED and func not in views.VIEWS):
            return None
        with without_torch_function():
            try:
                return self._handle(func, args, kwargs)
            finally:
                self.finish()

    def _handle(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Replace or defer a call. None means that it must run as it is."""
        self._update_state()
        if self.state.hooks != self._hooks or self._functions_entered:
            return None
        if type(func) is DispatchCache and is_observed():
            return None
        is_view = func in views.VIEWS and args and type(args[0]) is Deferred
        if is_view and (view := self._defer_view(func, args, kwargs)) is not None:
            return view
        if replace := REPLACEMENTS.get(func):
            return replace(self, *args, **kwargs)
        return None if is_view and func not in DEFERRABLE else self.defer(func, args, kwargs)

    def _defer_view(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """Defer a view of logits or of a pending product, so that a rule can look through it."""
        base = args[0].nonlin_expr
        is_alike = base.state.grad_mode == self.state.grad_mode and not self.state.is_traced
        if not is_alike or not is_pending(base):
            return None
        are_logits = logits.are_logits(base)
        if not (are_logits or projection.has_pending_product(base)):
            return None
        if (meta := views.view_meta(func, args, kwargs)) is None:
            return None
        if meta.returns_input:
            return args[0]
        if not (are_logits or views.keeps_rows(base.meta.result, meta.result)):
            return None
        expr = Expr(self, func, [base, *args[1:], *kwargs.values()], tuple(kwargs), [base], meta)
        base.is_aliased = expr.is_aliased = True
        self._pending.append(weakref.ref(result := expr.defer()))
        return result

    def defer(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        if (parsed := parse(func, args, kwargs, self.state)) is None:
            return None
        arguments, operands, meta = parsed
        if meta.returns_input:
            return args[0]
        if self._shared and any(
            isinstance(each, Tensor) and each.untyped_storage() in self._shared for each in operands
        ):
            return None
        target = arguments[0]
        if (
            meta.inplace
            and is_pending(target)
            and (target.is_aliased or target.reads_only_snapshots)
        ):
            return None
        expr = Expr(self, func, arguments, tuple(kwargs), operands, meta)
        if self.recorder is not None:
            expr.path = self.recorder.path
        if expr.depth > 1 and (earlier := calls_to_compute_now(expr)):
            for each in earlier:
                each.compute()
            if meta.inplace:  # The tensor that it writes to may have been computed just now.
                return None
            expr.refresh()
        if expr.writes_real_tensor:
            self._flush_readers(args[:1])
            return expr.compute()
        result = expr.defer(args[0] if meta.inplace else None)
        if not meta.inplace:
            self._pending.append(weakref.ref(result))
        if len(self._pending) > _MAX_PENDING and len(live := self._pending_exprs()) > _MAX_PENDING:
            live[0].compute()
        return result if self.defers else expr.compute()

    def run(self, func: Any, args: Any, kwargs: dict[str, Any], is_kernel: bool = False) -> Any:
        if not (self._pending or torch.is_grad_enabled() or func in EXPOSES_MEMORY):
            return func(*args, **kwargs)
        tensors = tensors_in([*args, *kwargs.values()] if kwargs else args)
        with without_torch_function():
            if self._pending:
                self._update_state()
                for each in tensors:
                    if type(each) is Deferred:
                        each.nonlin_expr.compute()
                if func in RUNS_BACKWARD:
                    self.flush()
                elif func not in READS_ONLY or "out" in kwargs:
                    self._flush_readers(tensors)
            # A checkpoint's recomputation has no mode, and must save the same tensors as its
            # forward.
            is_repeated = func in READS_ADDRESS and guard.saved_tensor_hooks() != self._hooks
            if func in EXPOSES_MEMORY and not is_repeated:
                for each in tensors:
                    if type(each) in (Tensor, Parameter) and internals.has_storage(each):
                        recompute.mark_exposed(each)
                        if func in MAKES_ARRAY:
                            self._shared.add(each.untyped_storage())
            hooks = _NO_CONTEXT if func in RUNS_BACKWARD else self.recomputing(tensors, is_kernel)
        with hooks:
            return func(*args, **kwargs)

    def run_function(self, apply: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call an `autograd.Function`. The calls in its forward are seen, but not deferred."""
        self._functions_entered += 1
        try:
            return apply(*map(computed, args), **kwargs)
        finally:
            self._functions_entered -= 1

    def recomputing(self, inputs: Sequence[Any], is_kernel: bool = False) -> AbstractContextManager:
        if not torch.is_grad_enabled():
            return _NO_CONTEXT
        # A kernel's inputs are unpacked twice, which other saved-tensor hooks may not allow.
        is_needed = recompute.mark_modified(inputs) or is_kernel
        is_needed = is_needed and (self._computing is not None or self.is_active)
        is_possible = is_needed and internals.allows_saved_tensor_hooks()
        return recompute.recomputing(self._since) if is_possible else _NO_CONTEXT

    def costs_nothing_to_save(self, tensor: Tensor) -> bool:
        return recompute.costs_nothing_to_save(tensor, self._since)

    def compute(self, expr: Expr) -> Tensor:
        if (outer := self._computing) is not None and outer == expr.state:
            return evaluate(expr)
        is_same = settings_now() == expr.state
        with without_torch_function(), _NO_CONTEXT if is_same else expr.state.restored():
            self._computing = expr.state
            try:
                require_unchanged(expr)
                result = evaluate(expr)
            except BaseException:
                self._drop_saved_tensor_hooks()
                raise
            finally:
                self._computing = outer
            if outer is None:
                self.refresh()
                if self._has_finished:  # No mode is open to see a write to the new result.
                    self.flush()
        return result

    def refresh(self) -> None:
        for expr in self._pending_exprs():
            expr.refresh()

    def report_kernel(
        self,
        calls: Sequence[Expr],
        name: str | Callable[[], str],
        reason: str,
        category: Category = Category.FORMULA,
    ) -> None:
        if self.recorder is not None:
            text = name if isinstance(name, str) else name()
            self.recorder.add([call.path for call in calls], text, reason, category)

    def flush(self) -> None:
        """Compute every deferred tensor that user code holds, unless it reads only snapshots."""
        for expr in self._pending_exprs():
            if not expr.reads_only_snapshots:
                expr.compute()

    def finish(self) -> None:
        """After the module returns, compute all but logits that have or may get a loss."""
        with without_torch_function():
            can_stay_deferred = self.defers and not patches.is_inside_function()
            for expr in self._pending_exprs():
                chain = logits.chain_of(expr) if is_pending(expr) else None
                has_loss = chain is not None and any(call.has_loss for call in chain)
                may_get_loss = chain and expr.meta.result.requires_grad and logits.are_logits(expr)
                if not (can_stay_deferred and (has_loss or may_get_loss)):
                    expr.compute()
                elif not expr.reads_only_snapshots:
                    logits.snapshot_inputs(expr)
                    self.refresh()
            self._has_finished, self._hooks, self.unbound = True, None, {}
            _finished.add(self)
            self.flush()

    def abandon(self, error: BaseException) -> None:
        """Clean up after the module raised, as a checkpoint does to end its recomputation early."""
        if type(error).__name__ == "_StopRecomputationError":
            # So their local variables are not computed.
            traceback.clear_frames(error.__traceback__)
        self._drop_saved_tensor_hooks()
        with suppress(Exception):  # For example, running out of memory again.
            self.flush()

    def _drop_saved_tensor_hooks(self) -> None:
        """A checkpoint that has raised accepts no more tensors, so pending calls must skip it."""
        for expr in self._pending_exprs():
            expr.state = expr.state._replace(hooks=None)

    def _pending_exprs(self) -> list[Expr]:
        self._pending = [each for each in self._pending if type(each()) is Deferred]
        return [each().nonlin_expr for each in self._pending]  # type: ignore[union-attr]

    def _update_state(self) -> None:
        """Compute the pending calls if grad mode, autocast, hooks or the stream have changed."""
        if (settings := settings_now()) != self.state:
            self.flush()
            self.state = State(*settings)

    def _flush_readers(self, tensors: Sequence[Tensor]) -> None:
        """Compute the pending calls that read the storage of any of these tensors."""
        if tensors and (live := self._pending_exprs()):
            is_known = all(
                type(t) in (Tensor, Parameter) and internals.has_storage(t) for t in tensors
            )
            storages = {each.untyped_storage() for each in tensors} if is_known else set()
            for expr in live:
                read = [each.untyped_storage() for each in (expr.leaves or {}).values()]
                if not is_known or not storages.isdisjoint(read):
                    expr.compute()


@never_compiled(with_callees=True)
def compute_for_unseen_code() -> None:
    """Compute pending calls before code that no mode sees runs.

    That code may be a loss, so logits that have none yet are computed too.
    """
    if mode := current_mode():
        mode.flush()
    for expr in [expr for each in list(_finished) for expr in each._pending_exprs()]:
        if is_pending(expr) and not any(call.has_loss for call in expr.graph()):
            expr.compute()


def current_mode() -> FusionMode | None:
    for mode in guard.function_modes() if OPEN_MODES else ():
        if type(mode) is FusionMode:
            return mode
    return None


def _is_small(args: Sequence[Any]) -> bool:
    """Whether this is inference, and no argument is large enough for its call to be deferred."""
    if torch.is_grad_enabled():
        return False
    for each in args:
        if isinstance(each, Tensor) and each.numel() >= thresholds.DEFERRED_IN_INFERENCE:
            return False
    return True


def tensors_in(values: Any) -> list[Tensor]:
    found = []
    for each in values:
        if isinstance(each, Tensor):
            found.append(each)
        elif isinstance(each, (list, tuple)):
            found += tensors_in(each)
    return found
