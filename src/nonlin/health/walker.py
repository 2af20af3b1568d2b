"""Following a forward pass, and stopping at each activation however it is written."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from nonlin import internals
from nonlin.health.curve import is_linear
from nonlin.health.inline import Found, InlineFormulas, Place, is_torchs_activation
from nonlin.health.masks import mask_within
from nonlin.health.origins import Origin, Origins
from nonlin.internals import transforms_are_active
from nonlin.models.effects import METADATA
from nonlin.models.entry import observed
from nonlin.models.interception import AMBIGUOUS, Call, Interceptor, is_signal
from nonlin.models.mode import tensors_in
from nonlin.models.naming import name_of
from nonlin.ops.observing import is_observed
from nonlin.workloads.runner import float_tensors

_WRITING_OPERATORS = {"__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__setitem__"}


class Hook:
    """A hook that does nothing in a copy of the model, or in a saved one."""

    def __init__(self, function: Callable[..., Any] | None = None) -> None:
        self.function = function

    def __call__(self, *arguments: Any) -> None:
        if self.function is not None:
            self.function(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()


class Walker(Interceptor):
    """Calls `visit` for each activation, between `begin` and `end` of a `hooked` model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        if isinstance(model, torch.jit.ScriptModule):
            raise TypeError("The inside of a TorchScript model cannot be seen. Use the original.")
        self.model = model
        self.paths = {module: path for path, module in model.named_modules()}
        self.origins = Origins()
        self._inline = InlineFormulas(self.origins, self._arrive)
        self._visits: Counter[str] = Counter()
        # The running modules and, for each that may be an activation, where its formula starts.
        self._running: list[tuple[Place, object]] = []
        self._pass: ExitStack | None = None

    def visit(self, name: str, found: Found) -> set[str] | None:
        """Gives the set in which to note the site's roles."""
        raise NotImplementedError

    def ran(self, name: str, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """One of torch's functions has run, other than the known activations."""

    def returned(self, module: nn.Module, output: object) -> None:
        """A module's forward has ended."""

    @property
    def place(self) -> Place:
        return self._running[-1][0]

    def name_here(self, function: str, place: Place | None = None, is_module: bool = False) -> str:
        """The name of a site, which counts as one more visit."""
        module = (place or self.place).module
        name = path = self.paths[module]
        if not path or not (is_module or is_torchs_activation(module)):
            name = f"{path}:{function}".removeprefix(":")
        self._visits[name] += 1
        return name if self._visits[name] == 1 else f"{name}#{self._visits[name]}"

    @contextmanager
    def hooked(self, root: nn.Module) -> Iterator[None]:
        """Hooks turn off fused paths, so they must stay while a checkpoint may be recomputed."""
        with ExitStack() as undo:
            if internals.is_compiler_loaded():
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            undo.enter_context(observed(root))
            enter, leave = Hook(self._enter), Hook(self._leave)
            for module in root.modules():
                if module is not root and not isinstance(module, torch.jit.ScriptModule):
                    undo.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                    undo.enter_context(module.register_forward_hook(leave, always_call=True))
            undo.callback(self.abandon)
            yield

    def begin(self, root: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self.abandon()
        self.origins, self._visits = Origins(), Counter()
        for value in tensors_in([*args, *kwargs.values()]):
            self.origins[value] = Origin()
        self._listen()
        self._enter(root, args, kwargs)

    def end(self, root: nn.Module, output: object) -> None:
        self._leave(root, (), output)
        self._end_formulas(output)
        self.abandon()

    @contextmanager
    def going_on(self, root: nn.Module) -> Iterator[None]:
        """After `end`, follow what is done with the output."""
        self._listen()
        self._running.append((Place(root, None), None))
        try:
            yield
        finally:
            self.abandon()

    def abandon(self) -> None:
        if self._pass is not None:
            self._pass.close()
        self._pass, self._running, self.suspended = None, [], 0
        self._inline = InlineFormulas(self.origins, self._arrive)

    def operation(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func in METADATA or not self._running or transforms_are_active():
            return func(*args, **kwargs)
        inline, trace = self._inline, self._inline.following(func, args, kwargs, self.place)
        if trace is None:
            for each in tensors_in([*args, *kwargs.values()]):
                inline.end(each, name)
        if args and isinstance(args[0], Tensor) and _writes(func):
            inline.before_write(args[0])
            inline.forget(args[0])
        result = func(*args, **kwargs)
        for each in tensors_in([result]):
            if trace is not None and trace.steps:
                self.origins.bend(each, trace.source.origin)
            else:
                self.origins.note(name, args, kwargs, each)
            if trace is not None:
                inline[each] = trace
        self.ran(name, func, args, kwargs, result)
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
            self.origins.bend(output, origin)
        return output

    def _listen(self) -> None:
        self._inline = InlineFormulas(self.origins, self._arrive)
        self._pass = ExitStack()
        self._pass.enter_context(self.listening())

    def _end_formulas(self, output: object) -> None:
        self.suspended += 1
        for each in float_tensors(output):
            self._inline.end(each, "output")
        self._inline.end_all()
        self.suspended -= 1

    def _arrive(self, found: Found) -> None:
        call, origin = found.call, found.origin or Origin()
        if call.x.numel() and not call.x.is_meta and not is_linear(call.formula):
            function = call.function or name_of(call.formula)
            roles = self.visit(self.name_here(function, found.place, found.is_module), found)
            for each in (found.output, found.result):
                self.origins[each] = Origin(origin.dim, origin.units, roles=roles)

    def _enter(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if self.suspended or self._pass is None or not is_observed() or module not in self.paths:
            return
        self.suspended += 1
        try:
            mask = mask_within(module, args, kwargs, self.place.mask if self._running else None)
            source = None
            if len(args) == 1 and not kwargs and is_signal(args[0]) and _may_be_formula(module):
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
            self.returned(module, output)
        finally:
            self.suspended -= 1


def _writes(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    return name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def _may_be_formula(module: nn.Module) -> bool:
    """torch's own modules are seen by their calls, which may be part of a larger formula."""
    if type(module).__module__.startswith("torch.nn."):
        return False
    return all(each.numel() in (1, *each.shape) for each in module.parameters())
