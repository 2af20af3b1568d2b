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

from nonlin.models import internals
from nonlin.models.deferred import Deferred, Expr, computed
from nonlin.models.effects import EXPOSES_MEMORY, METADATA, READS_ONLY, RUNS_BACKWARD
from nonlin.models.internals import without_subclasses, without_torch_function
from nonlin.models.operators import DEFERRABLE
from nonlin.models.parsing import parse
from nonlin.models.recording import RECORDER
from nonlin.models.rules import FUSIONS, REPLACEMENTS
from nonlin.models.state import State, settings_now
from nonlin.ops import guard, recompute
from nonlin.ops.observing import is_observed
from nonlin.ops.shortcuts import OPEN_MODES, Shortcuts

# These bound the work for each call, and how long a deferred call keeps its inputs alive.
_MOST_PENDING, _DEEPEST, _MOST_PROJECTIONS = 16, 24, 2
_KNOWN = DEFERRABLE | set(REPLACEMENTS)
_NOTHING = nullcontext()


class FusionMode(TorchFunctionMode):
    """One call of an accelerated module. Nothing outlives it that is not an ordinary tensor.

    Inside a checkpoint or an `autograd.Function` that the module's code enters, it defers nothing:
    that code may run again in backward, without this mode, and must do the same both times.
    """

    def __init__(self, dropout: bool, defers: bool = True) -> None:
        super().__init__()
        self.dropout, self.defers, self.recorder = dropout, defers, RECORDER.get()
        # All pending calls share this state. It is taken again whenever the settings have changed.
        self.state = State(*settings_now())
        self._hooks, self._since = self.state.hooks, guard.next_sequence_nr()
        self._functions_entered = 0
        self._pending: list[weakref.ref[Deferred]] = []
        self._is_computing = False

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
        if func in _KNOWN or (type(func) is Shortcuts and not is_observed()):
            with without_torch_function():
                self._follow_state()
                if self.state.hooks == self._hooks and not self._functions_entered:
                    replace = REPLACEMENTS.get(func)
                    if replace and (result := replace(self, *args, **kwargs)) is not None:
                        return result
                    if (result := self.defer(func, args, kwargs)) is not None:
                        return result
        return self.run(func, args, kwargs, type(func) is Shortcuts)

    def defer(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """The result of a call, usually not yet computed, or None if torch has to run it now."""
        if (parsed := parse(func, args, kwargs, self.state)) is None:
            return None
        arguments, operands, meta = parsed
        if meta.returns_input:
            return args[0]
        expr = Expr(self, func, arguments, tuple(kwargs), operands, meta)
        if self.recorder is not None:
            expr.path = self.recorder.path
        if expr.depth > 1 and (earlier := _cannot_wait_for(expr)):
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
        tensors = _tensors_in([*args, *kwargs.values()] if kwargs else args)
        with without_torch_function():
            if self._pending:
                self._follow_state()
                for each in tensors:
                    if type(each) is Deferred:
                        each.expr.compute()
                if func in RUNS_BACKWARD:
                    self.flush()
                elif func not in READS_ONLY:
                    self._flush_readers(tensors)
            if func in EXPOSES_MEMORY:
                for each in tensors:
                    if type(each) is Tensor and guard.has_storage(each):
                        recompute.mark_exposed(each)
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
        is_needed = is_needed and (self._is_computing or self.is_active)
        is_possible = is_needed and internals.allows_saved_tensor_hooks()
        return recompute.recomputing(self._since) if is_possible else _NOTHING

    def compute(self, expr: Expr) -> Tensor:
        if self._is_computing:
            return _evaluate(expr)
        is_same = settings_now() == expr.state
        with without_torch_function(), _NOTHING if is_same else expr.state.restored():
            self._is_computing = True
            try:
                result = _evaluate(expr)
            except BaseException:
                self._leave_hooks()
                raise
            finally:
                self._is_computing = False
            for other in self._live():
                other.refresh()
        return result

    def note(self, calls: Sequence[Expr], name: Callable[[], str], reason: str) -> None:
        """Tell the report, if one is being recorded, that a kernel has run these calls."""
        if self.recorder is not None:
            self.recorder.add([call.path for call in calls], name(), reason)

    def flush(self) -> None:
        """Compute all that the user's code can still reach."""
        for expr in self._live():
            expr.compute()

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
        return [each().expr for each in self._pending]  # type: ignore[union-attr]

    def _follow_state(self) -> None:
        if (settings := settings_now()) != self.state:
            self.flush()
            self.state = State(*settings)

    def _flush_readers(self, tensors: Sequence[Tensor]) -> None:
        """Compute the deferred calls that read memory which these tensors share."""
        if tensors and (live := self._live()):
            is_known = all(type(t) in (Tensor, Parameter) and guard.has_storage(t) for t in tensors)
            storages = {each.untyped_storage() for each in tensors} if is_known else set()
            for expr in live:
                read = [each.untyped_storage() for each in (expr.leaves or {}).values()]
                if not is_known or not storages.isdisjoint(read):
                    expr.compute()


def current_mode() -> FusionMode | None:
    for mode in guard.function_modes() if OPEN_MODES else ():
        if type(mode) is FusionMode:
            return mode
    return None


def _evaluate(expr: Expr) -> Tensor:
    if expr.depth > 1:
        # A value that the user's code can still reach may get a hook, so it needs its own node.
        for earlier in [each for each in expr.graph()[:-1] if each.deferred() is not None]:
            earlier.compute()
    for rule in FUSIONS:
        if (result := rule(expr)) is not None:
            return expr.finish(result)
    return expr.finish(expr.replay())


def _cannot_wait_for(expr: Expr) -> list[Expr]:
    """Which of the calls before a new one are to run now."""
    if (is_deep := expr.depth > _DEEPEST) or expr.meta.jumps:
        return [
            e for e in expr.operands if type(e) is Expr and (is_deep or not e.meta.is_projection)
        ]
    if expr.projections > (0 if expr.meta.reduces else _MOST_PROJECTIONS):  # A block has ended.
        return [each for each in expr.graph()[:-1] if each.meta.is_projection][-1:]
    return []


def _tensors_in(values: Any) -> list[Tensor]:
    found = []
    for each in values:
        if isinstance(each, Tensor):
            found.append(each)
        elif type(each) in (list, tuple):
            found += _tensors_in(each)
    return found
