"""Tracing a forward pass to find each activation, however it is written."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from nonlin import internals
from nonlin.health.curve import is_linear
from nonlin.health.inline import (
    FoundActivation,
    InlineFormulas,
    Place,
    is_torch_activation,
    is_vector,
)
from nonlin.health.masks import mask_within
from nonlin.health.origins import Origin, Origins, Role
from nonlin.internals import transforms_are_active
from nonlin.models.effects import METADATA
from nonlin.models.entry import observed
from nonlin.models.interception import AMBIGUOUS, Call, Interceptor, is_float_tensor
from nonlin.models.mode import tensors_in
from nonlin.models.naming import name_of
from nonlin.ops.observing import is_observed
from nonlin.workloads.runner import float_tensors

_IN_PLACE_OPERATORS = {
    "__iadd__",
    "__isub__",
    "__imul__",
    "__itruediv__",
    "__idiv__",
    "__setitem__",
}


class Hook:
    """A hook that does nothing after deepcopy or pickling. Saved models name this class."""

    def __init__(self, function: Callable[..., Any] | None = None) -> None:
        self.function = function

    def __call__(self, *arguments: Any) -> None:
        if self.function is not None:
            self.function(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()


class Walker(Interceptor):
    """Calls `on_activation` for each activation between `begin` and `end`, inside `hooked`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        if isinstance(model, torch.jit.ScriptModule):
            raise TypeError("A TorchScript model cannot be inspected. Pass the original module.")
        self.model = model
        self.paths = {module: path for path, module in model.named_modules()}
        self.origins = Origins()
        self._inline = InlineFormulas(self.origins, self._report)
        self._visits: Counter[str] = Counter()
        # The stack of running modules. One that may be an activation comes with its formula's
        # source.
        self._running: list[tuple[Place, object]] = []
        self._pass: ExitStack | None = None

    def on_activation(self, name: str, found: FoundActivation) -> set[Role] | None:
        """Called for each activation. Returns the site's set of roles, which later calls add to."""
        raise NotImplementedError

    def on_call(self, name: str, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """Called after each torch function other than the known activations."""

    def on_module_output(self, module: nn.Module, output: object) -> None:
        """Called after each module's forward."""

    @property
    def place(self) -> Place:
        return self._running[-1][0]

    def next_name(self, function: str, place: Place | None = None, is_module: bool = False) -> str:
        """The name of a site. Each further call for the same site appends #2, #3 and so on."""
        module = (place or self.place).module
        name = path = self.paths[module]
        if not path or not (is_module or is_torch_activation(module)):
            name = f"{path}:{function}".removeprefix(":")
        self._visits[name] += 1
        return name if self._visits[name] == 1 else f"{name}#{self._visits[name]}"

    @contextmanager
    def hooked(self, root: nn.Module) -> Iterator[None]:
        """Add the module hooks. They disable fused paths, so must stay for recomputation."""
        with ExitStack() as undo:
            if internals.is_compiler_loaded():
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            undo.enter_context(observed(root))
            enter, leave = Hook(self._enter), Hook(self._leave)
            for module in root.modules():
                if module is not root and not isinstance(module, torch.jit.ScriptModule):
                    undo.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                    undo.enter_context(module.register_forward_hook(leave, always_call=True))
            undo.callback(self.reset)
            yield

    def begin(self, root: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self.reset()
        self.origins, self._visits = Origins(), Counter()
        for value in tensors_in([*args, *kwargs.values()]):
            self.origins[value] = Origin()
        self._start()
        self._enter(root, args, kwargs)

    def end(self, root: nn.Module, output: object) -> None:
        self._leave(root, (), output)
        self._end_formulas(output)
        self.reset()

    @contextmanager
    def resumed(self, root: nn.Module) -> Iterator[None]:
        """Trace again after `end`, to see what the loss does with the output."""
        self._start()
        self._running.append((Place(root, None), None))
        try:
            yield
        finally:
            self.reset()

    def reset(self) -> None:
        """Stop tracing, and drop the state of the pass."""
        if self._pass is not None:
            self._pass.close()
        self._pass, self._running, self.suspended = None, [], 0
        self._inline = InlineFormulas(self.origins, self._report)

    def operation(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func in METADATA or not self._running or transforms_are_active():
            return func(*args, **kwargs)
        inline, trace = self._inline, self._inline.trace_call(func, args, kwargs, self.place)
        if trace is None:
            for each in tensors_in([*args, *kwargs.values()]):
                inline.end(each, name)
        if args and isinstance(args[0], Tensor) and _is_in_place(func):
            inline.before_write(args[0])
            inline.forget(args[0])
        result = func(*args, **kwargs)
        for each in tensors_in([result]):
            if trace is not None and trace.steps:
                self.origins.note_nonlinear(each, trace.source.origin)
            else:
                self.origins.note(name, args, kwargs, each)
            if trace is not None:
                inline[each] = trace
        self.on_call(name, func, args, kwargs, result)
        return result

    def activation(self, call: Call, run: Callable[[], Tensor]) -> Tensor:
        if is_linear(call.formula) or not self._running:
            return run()
        if transforms_are_active():
            self.unreadable("it runs inside a torch.func transform")
            return run()
        origin = self.origins.get(call.x)
        is_known = call.function not in AMBIGUOUS or bool(origin and origin.is_layer)
        output = self._inline.activation(call, self.place, run, is_known)
        if call.up is None:
            self.origins.note_nonlinear(output, origin)
        return output

    def _start(self) -> None:
        self._inline = InlineFormulas(self.origins, self._report)
        self._pass = ExitStack()
        self._pass.enter_context(self.intercepting())

    def _end_formulas(self, output: object) -> None:
        self.suspended += 1
        for each in float_tensors(output):
            self._inline.end(each, "output")
        self._inline.end_all()
        self.suspended -= 1

    def _report(self, found: FoundActivation) -> None:
        call, origin = found.call, found.origin or Origin()
        if call.x.numel() and not call.x.is_meta and not is_linear(call.formula):
            function = call.function or name_of(call.formula)
            roles = self.on_activation(
                self.next_name(function, found.place, found.is_module), found
            )
            for each in (found.output, found.result):
                self.origins[each] = Origin(origin.dim, origin.units, roles=roles)

    def _enter(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if self.suspended or self._pass is None or not is_observed() or module not in self.paths:
            return
        self.suspended += 1
        try:
            mask = mask_within(module, args, kwargs, self.place.mask if self._running else None)
            source = None
            if (
                len(args) == 1
                and not kwargs
                and is_float_tensor(args[0])
                and _may_be_formula(module)
            ):
                self._inline.end(args[0], "output")
                self._inline.forget(args[0])
                source = self._inline.source_of(args[0])
            self._running.append((Place(module, mask), source))
        finally:
            self.suspended -= 1

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if not self._running or self.place.module is not module or not is_observed():
            return
        self.suspended += 1
        try:
            place, source = self._running.pop()
            if source is not None:
                self._inline.end_module(source, output, place)
            self.on_module_output(module, output)
        finally:
            self.suspended -= 1


def _is_in_place(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def _may_be_formula(module: nn.Module) -> bool:
    """Whether to try tracing the module as one activation. This runs for every module call.

    Modules of torch.nn are excluded, since their calls may be part of a larger formula.
    """
    if type(module).__module__.startswith("torch.nn."):
        return False
    return all(map(is_vector, module.parameters()))
