"""The `TorchFunctionMode` that sees each torch call of a forward pass, and defers those it can."""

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
from nonlin.models.evaluation import cannot_wait_for, evaluate, require_unchanged
from nonlin.models.operators import DEFERRABLE
from nonlin.models.parsing import parse
from nonlin.models.recording import RECORDER
from nonlin.models.rules import REPLACEMENTS, projection
from nonlin.models.state import State, settings_now
from nonlin.ops import guard, recompute
from nonlin.ops.dispatch_cache import OPEN_MODES, DispatchCache
from nonlin.ops.guard import never_compiled
from nonlin.ops.observing import is_observed

# It bounds the work for each call that is not deferred.
_MOST_PENDING = 16
_KNOWN = DEFERRABLE | set(REPLACEMENTS)
_FORMULAS = DEFERRABLE - set(REPLACEMENTS)
_NOTHING = nullcontext()

# The modes that have ended, for as long as logits of theirs are still deferred.
_finished: "weakref.WeakSet[FusionMode]" = weakref.WeakSet()


class FusionMode(TorchFunctionMode):
    """One call of an accelerated module. No deferred tensor outlives it, but for logits.

    Inside a checkpoint or an `autograd.Function` that the module's code enters, it defers nothing:
    that code may run again in backward, without this mode, and must do the same both times.
    """

    def __init__(self, dropout: bool, defers: bool = True) -> None:
        super().__init__()
        self.dropout, self.defers, self.recorder = dropout, defers, RECORDER.get()
        # All pending calls share this state. It is taken again whenever the settings have changed.
        self.state = State(*settings_now())
        self._hooks, self._since = self.state.hooks, internals.next_sequence_nr()
        self._functions_entered = 0
        # Memory that this call has given to an array, which may write to it unseen.
        self._shared: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._pending: list[weakref.ref[Deferred]] = []
        # For each stack of experts' weights, its parts by their index.
        self.unbound: dict[Any, dict[int, Tensor]] = {}
        # The state in which calls are being computed.
        self._computing: State | None = None
        self._has_finished = False

    @property
    def is_active(self) -> bool:
        return not self._functions_entered and guard.saved_tensor_hooks() == self._hooks

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():
            return func(*args, **kwargs)
        if func in METADATA:
            with without_subclasses() if Deferred in types else _NOTHING:
                return func(*args, **kwargs)
        if func in _FORMULAS and not (self._pending or Deferred in types) and _is_small(args):
            return func(*args, **kwargs)
        if (
            func in _KNOWN
            or type(func) is DispatchCache
            or (func in views.VIEWS and Deferred in types)
        ):
            with without_torch_function():
                if (result := self._handle(func, args, kwargs)) is not None:
                    return result
        return self.run(func, args, kwargs, type(func) is DispatchCache)

    def resume(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A call on logits that have left the model. None if it needs their values."""
        if not self._has_finished or (func not in _KNOWN and func not in views.VIEWS):
            return None
        with without_torch_function():
            try:
                return self._handle(func, args, kwargs)
            finally:
                self.finish()

    def _handle(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._follow_state()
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
        base = args[0].nonlin_expr
        is_alike = base.state[:2] == self.state[:2] and not self.state.is_traced
        if not is_alike or not is_pending(base):
            return None
        are_logits = logits.are_logits(base)
        if not (are_logits or projection.is_waiting_in(base)):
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
        """The result of a call, usually not yet computed, or None if torch has to run it now."""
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
        if meta.inplace and is_pending(target) and (target.is_aliased or target.is_sealed):
            return None
        expr = Expr(self, func, arguments, tuple(kwargs), operands, meta)
        if self.recorder is not None:
            expr.path = self.recorder.path
        if expr.depth > 1 and (earlier := cannot_wait_for(expr)):
            for each in earlier:
                each.compute()
            if meta.inplace:  # Its target may be real by now.
                return None
            expr.refresh()
        if expr.writes:
            self._flush_readers(args[:1])
            return expr.compute()
        result = expr.defer(args[0] if meta.inplace else None)
        if not meta.inplace:
            self._pending.append(weakref.ref(result))
        if len(self._pending) > _MOST_PENDING and len(live := self._live()) > _MOST_PENDING:
            live[0].compute()
        return result if self.defers else expr.compute()

    def run(self, func: Any, args: Any, kwargs: dict[str, Any], is_kernel: bool = False) -> Any:
        """Make a call now, on real tensors, after all deferred calls that it could disturb."""
        if not (self._pending or torch.is_grad_enabled() or func in EXPOSES_MEMORY):
            return func(*args, **kwargs)
        tensors = tensors_in([*args, *kwargs.values()] if kwargs else args)
        with without_torch_function():
            if self._pending:
                self._follow_state()
                for each in tensors:
                    if type(each) is Deferred:
                        each.nonlin_expr.compute()
                if func in RUNS_BACKWARD:
                    self.flush()
                elif func not in READS_ONLY or "out" in kwargs:
                    self._flush_readers(tensors)
            # A checkpoint's second run has no mode, and must recompute what its first run did.
            is_repeated = func in READS_ADDRESS and guard.saved_tensor_hooks() != self._hooks
            if func in EXPOSES_MEMORY and not is_repeated:
                for each in tensors:
                    if type(each) in (Tensor, Parameter) and internals.has_storage(each):
                        recompute.mark_exposed(each)
                        if func in MAKES_ARRAY:
                            self._shared.add(each.untyped_storage())
            saving = _NOTHING if func in RUNS_BACKWARD else self.saving(tensors, is_kernel)
        with saving:
            return func(*args, **kwargs)

    def run_function(self, apply: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call an `autograd.Function`. The calls in its forward are seen, but not deferred."""
        self._functions_entered += 1
        try:
            return apply(*map(computed, args), **kwargs)
        finally:
            self._functions_entered -= 1

    def saving(self, inputs: Sequence[Any], is_kernel: bool = False) -> AbstractContextManager:
        """For an operation on `inputs`: those that kernels have made are recomputed, not saved."""
        if not torch.is_grad_enabled():
            return _NOTHING
        # A kernel's inputs are unpacked twice, which other hooks may not allow.
        is_needed = recompute.note_edits(inputs) or is_kernel
        is_needed = is_needed and (self._computing is not None or self.is_active)
        is_possible = is_needed and internals.allows_saved_tensor_hooks()
        return recompute.recomputing(self._since) if is_possible else _NOTHING

    def costs_nothing_to_save(self, tensor: Tensor) -> bool:
        return recompute.costs_nothing_to_save(tensor, self._since)

    def compute(self, expr: Expr) -> Tensor:
        if (outer := self._computing) is not None and outer == expr.state:
            return evaluate(expr)
        is_same = settings_now() == expr.state
        with without_torch_function(), _NOTHING if is_same else expr.state.restored():
            self._computing = expr.state
            try:
                require_unchanged(expr)
                result = evaluate(expr)
            except BaseException:
                self._leave_hooks()
                raise
            finally:
                self._computing = outer
            if outer is None:
                self.refresh()
                if self._has_finished:  # No mode would see a write to what has just become real.
                    self.flush()
        return result

    def refresh(self) -> None:
        for expr in self._live():
            expr.refresh()

    def note(self, calls: Sequence[Expr], name: Callable[[], str], reason: str) -> None:
        """Tell the report, if one is being recorded, that a kernel has run these calls."""
        if self.recorder is not None:
            self.recorder.add([call.path for call in calls], name(), reason)

    def flush(self) -> None:
        """Compute all that the user's code can still reach, unless no write can affect it."""
        for expr in self._live():
            if not expr.is_sealed:
                expr.compute()

    def finish(self) -> None:
        """The module has returned. Only logits go on waiting, if a loss has come or may come."""
        with without_torch_function():
            can_wait = self.defers and not patches.is_inside_function()
            for expr in self._live():
                chain = logits.chain_of(expr) if is_pending(expr) else None
                has_loss = chain is not None and any(call.has_loss for call in chain)
                may_get_one = chain and expr.meta.result.requires_grad and logits.are_logits(expr)
                if not (can_wait and (has_loss or may_get_one)):
                    expr.compute()
                elif not expr.is_sealed:
                    logits.seal(expr)
                    self.refresh()
            self._has_finished, self._hooks, self.unbound = True, None, {}
            _finished.add(self)
            self.flush()

    def abandon(self, error: BaseException) -> None:
        """The module's call has raised, as a checkpoint's does once it has all that it needs."""
        if type(error).__name__ == "_StopRecomputationError":
            traceback.clear_frames(error.__traceback__)  # Their variables need not be computed.
        self._leave_hooks()
        with suppress(Exception):  # Such as the same lack of memory again.
            self.flush()

    def _leave_hooks(self) -> None:
        """A checkpoint that has raised takes no more tensors."""
        for expr in self._live():
            expr.state = expr.state._replace(hooks=None)

    def _live(self) -> list[Expr]:
        self._pending = [each for each in self._pending if type(each()) is Deferred]
        return [each().nonlin_expr for each in self._pending]  # type: ignore[union-attr]

    def _follow_state(self) -> None:
        if (settings := settings_now()) != self.state:
            self.flush()
            self.state = State(*settings)

    def _flush_readers(self, tensors: Sequence[Tensor]) -> None:
        """Compute the deferred calls that read memory which these tensors share."""
        if tensors and (live := self._live()):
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
    """Code that no mode sees is about to run. It may be the loss that logits are waiting for."""
    if mode := current_mode():
        mode.flush()
    for expr in [expr for each in list(_finished) for expr in each._live()]:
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
