"""Recording which kernels run in which module, for the report."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from nonlin.models.thresholds import Category
from nonlin.ops.guard import function_modes

RECORDER: ContextVar["Recorder | None"] = ContextVar("nonlin recorder", default=None)


class Recorder:
    def __init__(self) -> None:
        # The reason and category of each kernel, by module path and formula name.
        self.kernels: dict[tuple[str, str], tuple[str, Category]] = {}
        # The modules that ran under an active mode, and those with a call that a kernel replaced.
        self.under_mode: set[str] = set()
        self.fused: set[str] = set()
        # For each module that ran, the dtype and size of its first input, if that was a tensor.
        self.inputs: dict[str, tuple[torch.dtype, int] | None] = {}
        self._running = [""]

    @property
    def path(self) -> str:
        """The path of the module that is running."""
        return self._running[-1]

    def add(self, paths: Sequence[str], name: str, reason: str, category: Category) -> None:
        """List a kernel under the innermost module that has all `paths`, or the running one."""
        paths = paths or [self.path]
        steps = zip(*[path.split(".") for path in paths], strict=False)
        common = ".".join(names[0] for names in takewhile(lambda s: len(set(s)) == 1, steps))
        self.kernels[common, name] = reason, category
        self.fused.update(paths)

    @contextmanager
    def recording(self, model: nn.Module) -> Iterator[None]:
        paths = {module: path for path, module in model.named_modules()}

        def enter(module: nn.Module, args: Any) -> None:
            if torch.compiler.is_compiling():
                return
            self._running.append(paths[module])
            if any(getattr(mode, "recorder", None) and mode.is_active for mode in function_modes()):
                self.under_mode.add(self.path)
            x = args[0] if args and isinstance(args[0], Tensor) else None
            self.inputs[self.path] = None if x is None else (x.dtype, x.numel())

        def leave(module: nn.Module, args: Any, output: Any) -> None:
            if not torch.compiler.is_compiling():
                self._running.pop()

        with ExitStack() as undo:
            for module in paths:
                if not isinstance(module, torch.jit.ScriptModule):
                    undo.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                    undo.enter_context(module.register_forward_hook(leave, always_call=True))
            undo.callback(RECORDER.reset, RECORDER.set(self))
            yield
