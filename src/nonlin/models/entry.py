"""How calling an accelerated module opens a `FusionMode`.

The module keeps its class and gets one attribute, its `Settings`. The class gets its own
`_call_impl`, the method that runs a module's hooks and forward. For an instance without settings,
that method calls torch's.

Hooks cannot be used for this: they turn off torch's fast paths, and do not run after a
KeyboardInterrupt. An instance attribute `forward` cannot either, because shallow copies share it.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from nonlin import internals
from nonlin.internals import compile_callback, is_jit_tracing
from nonlin.kernels.matmul.engines import engine_for
from nonlin.kernels.plain import constant_to_compiler
from nonlin.models import blind_spots, logits, patches, thresholds
from nonlin.models.mode import FusionMode, current_mode
from nonlin.models.source import may_drop
from nonlin.ops import guard
from nonlin.ops.dispatch_cache import OPEN_MODES
from nonlin.ops.guard import never_compiled

_ATTRIBUTE = "_nonlin_settings"
# In inference these run one fused torch operation, which any mode would turn off.
_WITH_FAST_PATH = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)


class Settings:
    """What `accelerate` stores on a module. The sizes decide only whether a mode is opened."""

    def __init__(self, cls: type[nn.Module], dropout: bool) -> None:
        self.cls, self.dropout = cls, dropout
        # The number of tools, such as `diagnose`, that read every activation in the forward pass
        # only.
        self.observers = 0
        # The typical hidden width, and the hidden sizes that open a mode in inference and training.
        self.width, self.min_elements = 0, (0, 0)
        # The input shape and argument count of the latest call that was too small even for
        # training.
        self.small_input: tuple[torch.Size, int] | None = None
        # The input's feature dimension: the last, or 1 for convolutions.
        self.dim = -1
        is_subclass = internals.KERNELS_ARE_ENABLED and cls is not Module
        if is_subclass and cls._call_impl is Module._call_impl:
            cls._call_impl = _call_impl  # type: ignore[method-assign, assignment]
            patches.forget_compiled_graphs()  # No guard of theirs would notice the new method.

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles refer to `Settings` by name. FSDP's and fx's classes cannot be pickled."""
        return Settings, (next(filter(_is_importable, self.cls.__mro__)), self.dropout)

    def __deepcopy__(self, memo: Any) -> "Settings":
        return Settings(self.cls, self.dropout)

    def measure(self, module: nn.Module) -> None:
        """Estimate the hidden width from the shapes of the module's weights."""
        layers = [each for each in module.modules() if not isinstance(each, nn.Embedding)]
        weights = [each for layer in layers for each in layer.parameters(recurse=False)]
        shapes = [each.shape for each in weights if not nn.parameter.is_lazy(each)]
        widths = [max(shape) for shape in shapes if len(shape) > 1]
        self.width = sorted(widths or [1])[len(widths) * 3 // 4]
        self.dim = 1 if any(len(shape) > 2 for shape in shapes) else -1
        self.width = max([self.width, *[head[0] // 8 for head in filter(logits.is_head, shapes)]])
        self.min_elements = thresholds.INFERENCE, thresholds.TRAINING
        # An activation, a norm or dropout makes few other calls, so a mode costs little.
        if not widths:
            self.min_elements = (
                thresholds.DROPOUT if may_drop(module) else thresholds.TRAINING,
            ) * 2


def install(module: nn.Module, dropout: bool) -> None:
    vars(module)[_ATTRIBUTE] = Settings(type(module), dropout)


def uninstall(module: nn.Module) -> None:
    vars(module).pop(_ATTRIBUTE, None)


def settings_of(module: nn.Module) -> Settings | None:
    return vars(module).get(_ATTRIBUTE)


@contextmanager
def observed(model: nn.Module) -> Iterator[None]:
    """Defer nothing inside checkpoints while the body runs.

    An observer computes every value in a checkpoint's forward, so the recomputation must too.
    """
    found = [each for each in map(settings_of, model.modules()) if each is not None]
    for settings in found:
        settings.observers += 1
    try:
        yield
    finally:
        for settings in found:
            settings.observers -= 1


@never_compiled(with_callees=False)
def _call_impl(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if (settings := self.__dict__.get(_ATTRIBUTE)) is None:
        return Module._call_impl(self, *args, **kwargs)
    if is_dynamo_compiling():
        return _call_compiled(self, *args, **kwargs)
    if compile_callback() is not None:
        with _without_mode():
            return _frame_for(type(self))(self, *args, **kwargs)  # type: ignore[arg-type]
    x = args[0] if args else next(iter(kwargs.values()), None)
    # Fast path: with one token or a tiny model, more than this comparison would be measurable.
    is_plain = type(x) is Tensor and not (OPEN_MODES or is_jit_tracing() or x.is_nested)
    if is_plain and (x.shape, len(args) + len(kwargs)) == settings.small_input:  # type: ignore[union-attr]
        return Module._call_impl(self, *args, **kwargs)
    scope = _scope_for(self, settings, args, kwargs)
    if scope is None:
        return Module._call_impl(self, *args, **kwargs)
    with scope:
        return scope.finish([Module._call_impl(self, *args, **kwargs)])


def _call_compiled(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling() and not guard.is_exporting():
        _rewrite_graph()
    return Module._call_impl(self, *args, **kwargs)


@functools.lru_cache(maxsize=256)
@never_compiled(with_callees=True)
def _frame_for(cls: type) -> Callable[..., Any]:
    """A copy of `_call_compiled` for each class, as Dynamo limits the graphs per code object."""
    return FunctionType(_call_compiled.__code__.replace(co_name=cls.__name__), globals())


@never_compiled(with_callees=True)
def _without_mode() -> "Scope":
    return Scope(current_mode(), None)


@constant_to_compiler
def _rewrite_graph() -> None:
    """Dynamo calls this while tracing, and does not put it in the graph."""
    from nonlin.models.compiled import rewrite_current_graph

    rewrite_current_graph(_run_under_mode)


def _run_under_mode(function: Callable[..., Any], *args: Any) -> Any:
    with Scope(current_mode(), FusionMode(dropout=False) if guard.uses_kernel() else None) as scope:
        return scope.finish([function(*args)])


class Scope:
    """A context in which mode `inner` replaces mode `outer`. Either may be None."""

    def __init__(self, outer: FusionMode | None, inner: FusionMode | None) -> None:
        self.outer, self.inner = outer, inner

    @never_compiled(with_callees=True)
    def __enter__(self) -> "Scope":
        blind_spots.install()
        if self.outer is not None:
            self.outer.flush()
        if self.inner is not None:
            OPEN_MODES.add(self.inner)
        patches.replace_mode(self.outer, self.inner)
        return self

    @never_compiled(with_callees=True)
    def finish(self, output: list[Any]) -> Any:
        """Compute the pending calls, and return `output[0]`.

        The output comes in a list so that no caller's frame holds it if a checkpoint stops early.
        """
        if self.inner is not None:
            self.inner.finish()
        return output[0]

    @never_compiled(with_callees=True)
    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        patches.replace_mode(self.inner, self.outer)
        if self.inner is not None:
            OPEN_MODES.discard(self.inner)
            if error is not None:
                self.inner.abandon(error)


@never_compiled(with_callees=True)
def _scope_for(
    module: nn.Module, settings: Settings, args: Any, kwargs: dict[str, Any]
) -> Scope | None:
    """The scope for this call, or None if the current mode, or the lack of one, can stay."""
    outer = current_mode()
    no_mode = None if outer is None else Scope(outer, None)
    if isinstance(module, _WITH_FAST_PATH) and _only_infers(module, args):
        return no_mode
    if outer is not None and outer.dropout == settings.dropout and outer.is_active:
        return None
    # From here on the outer mode must not matter: a checkpoint's recomputation has none.
    if not guard.uses_kernel():
        return no_mode
    if not settings.width:
        settings.measure(module)
    with internals.without_torch_function():
        x, count = _main_input(args, kwargs), len(args) + len(kwargs)
        is_training = torch.is_grad_enabled() or patches.is_inside_function()
        if not _is_large(x, settings, is_training):
            if (
                x is not None
                and (count == 1 or _is_hidden_or_tokens(x))
                and not _is_large(x, settings, True)
            ):
                settings.small_input = x.shape, count
            return no_mode
    if any(map(_is_checkpoint_hook, module._forward_pre_hooks.values())):
        return no_mode
    if outer is not None:
        outer.flush()  # Its autograd nodes must be created before the new mode is.
    defers = not (settings.observers and guard.saved_tensor_hooks())
    return Scope(outer, FusionMode(settings.dropout, defers))


def _main_input(args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The first tensor if it looks like hidden states or tokens, and otherwise the largest."""
    given = [*args, *[v for name, v in kwargs.items() if "mask" not in name]]
    if given and isinstance(given[0], dict | list | tuple):
        given = [*(given[0].values() if isinstance(given[0], dict) else given[0])]
    tensors = [each for each in given if isinstance(each, Tensor) and not each.is_nested]
    if tensors and _is_hidden_or_tokens(tensors[0]):
        return tensors[0]
    return max(tensors, key=torch.numel, default=None)


def _is_hidden_or_tokens(x: Tensor) -> bool:
    """Such an input sets the size of the call. A cache may be large when the call is small."""
    return x.ndim > 2 or (x.ndim == 2 and not x.is_floating_point())


def _is_large(x: Tensor | None, settings: Settings, is_training: bool) -> bool:
    """Whether the input, or a hidden tensor with as many rows, is large enough for a mode."""
    if x is None or not (count := torch.numel(x)) or not (x.is_cpu or x.is_cuda):
        return False
    has_features = x.is_floating_point() and x.ndim > 1
    rows = count // min(x.shape[-1], x.shape[settings.dim]) if has_features else count
    size, min_elements = max(count, rows * settings.width), settings.min_elements[is_training]
    if (
        x.is_cpu
        and not is_training
        and min_elements <= size < min_elements * thresholds.WITHOUT_PRODUCTS
    ):
        return settings.width == 1 or bool(engine_for(rows, settings.width // 4, settings.width))
    return size >= thresholds.on(x.is_cpu, min_elements)


def _only_infers(module: nn.Module, args: Any) -> bool:
    if module.training or not torch.is_grad_enabled():
        return not module.training
    return not any(getattr(each, "requires_grad", False) for each in (*args, *module.parameters()))


def _is_checkpoint_hook(hook: Callable[..., Any]) -> bool:
    """torch's composable checkpoint starts in a hook, which its recomputation does not run."""
    return "checkpoint" in (getattr(hook, "__module__", None) or "")


def _is_importable(cls: type) -> bool:
    found: Any = sys.modules.get(cls.__module__)
    for name in cls.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is cls
