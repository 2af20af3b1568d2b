"""Following a forward pass, and stopping at each activation however it is written."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nonlin.formula import Capture, capture
from nonlin.health.curve import is_linear
from nonlin.health.masks import Mask, mask_within
from nonlin.health.origins import Origin, Origins
from nonlin.models.entry import observed
from nonlin.models.interception import AMBIGUOUS, Call, Interceptor, is_signal
from nonlin.models.naming import name_of
from nonlin.models.sandbox import trace_copy
from nonlin.ops.observing import is_observed

# Gets the activation's output, and gives the set in which to note the site's roles.
type Then = Callable[[Tensor], set[str] | None]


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
    """Calls `visit` before each activation, between `begin` and `end` of a `hooked` model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        if isinstance(model, torch.jit.ScriptModule):
            raise TypeError("The inside of a TorchScript model cannot be seen. Use the original.")
        self.model = model
        self.paths = {module: path for path, module in model.named_modules()}
        self.origins = Origins()
        self._is_formula: dict[type, bool] = {}
        self._formulas: dict[nn.Module, Capture] = {}
        self._visits: Counter[str] = Counter()
        # The running modules, each with its mask and, if it is an activation, what follows.
        self._running: list[tuple[nn.Module, Mask | None, Callable[[Any], None] | None]] = []
        self._pass: ExitStack | None = None

    def visit(self, name: str, module: str, call: Call, mask: Mask | None) -> Then | None:
        raise NotImplementedError

    def returned(self, module: nn.Module, output: object) -> None:
        """A module's forward has ended."""

    @contextmanager
    def hooked(self, root: nn.Module) -> Iterator[None]:
        """Hooks turn off fused paths, so they must stay while a checkpoint may be recomputed."""
        with ExitStack() as undo:
            if "torch._dynamo" in sys.modules:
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
        for value in (*args, *kwargs.values()):
            if isinstance(value, Tensor):
                self.origins[value] = Origin()
        self._pass = ExitStack()
        self._pass.enter_context(self.listening())
        self._enter(root, args, kwargs)

    def end(self, root: nn.Module, output: object) -> None:
        self._leave(root, (), output)
        self.abandon()

    def abandon(self) -> None:
        if self._pass is not None:
            self._pass.close()
        self._pass, self._running, self.deaf = None, [], 0

    def operation(self, name: str, args: Any, kwargs: dict[str, Any], result: Tensor) -> None:
        self.origins.note(name, args, kwargs, result)

    def activation(self, call: Call, run: Callable[[], Tensor]) -> Tensor:
        origin = self.origins.get(call.x)
        if call.function in AMBIGUOUS and not (origin and origin.is_direct and origin.weights):
            return run()
        module, mask, _ = self._running[-1]
        path = self.paths[module]
        name = path
        if not path or module._modules or type(module).__module__ != nn.ReLU.__module__:
            name = f"{path}:{call.function or name_of(call.formula)}".removeprefix(":")
        finish = self._arrive(name, path, call, mask)
        output = run()
        finish(output)
        return output

    def _arrive(self, name: str, path: str, call: Call, mask: Mask | None) -> Callable[[Any], None]:
        origin = self.origins.get(call.x) or Origin()
        then = None
        if call.x.numel() and not call.x.is_meta and not is_linear(call.formula):
            self._visits[name] += 1
            visits = self._visits[name]
            then = self.visit(name if visits == 1 else f"{name}#{visits}", path, call, mask)

        def finish(output: Any) -> None:
            if isinstance(output, Tensor):
                roles = then(output) if then else None
                self.origins[output] = (
                    Origin(origin.dim, origin.units, roles=roles) if then else origin
                )

        return finish

    def _enter(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if self.deaf or self._pass is None or not is_observed() or module not in self.paths:
            return
        self.deaf += 1
        finish = None
        try:
            mask = mask_within(
                module, args, kwargs, self._running[-1][1] if self._running else None
            )
            if len(args) == 1 and not kwargs and (call := self._as_call(module, args[0])):
                path = self.paths[module]
                finish = self._arrive(path or name_of(call.formula), path, call, mask)
            self._running.append((module, mask, finish))
        finally:
            self.deaf -= finish is None  # The inside of an activation stays unseen.

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if not self._running or self._running[-1][0] is not module or not is_observed():
            return
        *_, finish = self._running.pop()
        self.deaf += finish is None
        try:
            if finish is not None:
                finish(output)
            self.returned(module, output)
        finally:
            self.deaf -= 1

    def _as_call(self, module: nn.Module, x: Any) -> Call | None:
        """What the module is about to do, if it is a formula of its input."""
        cls = type(module)
        if self._is_formula.get(cls) is False or not is_signal(x):
            return None
        try:
            if cls not in self._is_formula:
                self._is_formula[cls] = False
                _try_out(module, x)
                self._is_formula[cls] = True
            found = self._formulas.get(module)
            if found is None or found.tensors:
                if module._modules:  # Its parts may be anything, so it needs a trial of its own.
                    _try_out(module, x)
                found = self._formulas[module] = capture(partial(cls.forward, module), like=x)
            for tensor in found.tensors:
                tensor.expand_as(x)
        except Exception:  # Someone else's code ran on a traced value: it may raise anything.
            return None
        return Call(found.formula, x, found.tensors, found.inplace)


def _try_out(module: nn.Module, x: Tensor) -> None:
    """Raise unless the module can be traced without harm. torch's own are seen by their calls."""
    if type(module).__module__.startswith("torch.nn."):
        raise TypeError
    trace_copy(module, x, module.training)
