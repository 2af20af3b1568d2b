"""A mode that intercepts activations called as functions or methods, torch's or nonlin's."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nonlin.activations.catalogue.saturating import sigmoid
from nonlin.formula import Capture, Formula, capture
from nonlin.formula.formula import UP
from nonlin.formula.graph import ONE, substitute
from nonlin.formula.traced import call_traced
from nonlin.models.deferred import Deferred
from nonlin.ops.dispatch_cache import DispatchCache
from nonlin.ops.noise import RATE
from nonlin.ops.observing import observed_by

# These are often used for other purposes than as activations.
AMBIGUOUS = frozenset({"clamp", "clamp_min", "clip", "sin"})
_FUNCTIONS = AMBIGUOUS | {
    *("celu", "elu", "gelu", "glu", "hardshrink", "hardsigmoid", "hardswish", "hardtanh"),
    *("leaky_relu", "log_sigmoid", "mish", "prelu", "relu", "relu6", "rrelu", "selu", "sigmoid"),
    *("silu", "softplus", "softshrink", "softsign", "special_expit", "tanh", "tanhshrink"),
    "threshold",
}
_KNOWN_TYPES = (Tensor, Deferred, torch.nn.Parameter)


class Call(NamedTuple):
    """A call of an activation: `formula` of `x` and `parameters`, times `up` if that is given."""

    formula: Formula
    x: Tensor
    parameters: Sequence[Any]
    inplace: bool
    # The function's name, if it is one of torch's.
    function: str | None = None
    up: Tensor | None = None


class Interceptor(TorchFunctionMode):
    """Inside `intercepting()`, activations go to `activation` and other calls to `operation`."""

    def __init__(self) -> None:
        super().__init__()
        # While this is above zero, nothing is intercepted.
        self.suspended = 0

    def activation(self, call: Call, run: Callable[[], Tensor]) -> Tensor:
        """Return the result of an activation. `run()` computes it as it was called."""
        raise NotImplementedError

    def operation(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a torch function that is not an activation."""
        return func(*args, **kwargs)

    def unreadable(self, reason: str) -> None:
        """Called before an activation that cannot be described by a `Call`."""

    @contextmanager
    def intercepting(self) -> Iterator[None]:
        with self, observed_by(self._formula):
            yield

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # nonlin's own calls reach `_formula` instead.
        if self.suspended or type(func) is DispatchCache:
            return func(*args, **kwargs)
        self.suspended += 1
        try:
            name = getattr(func, "__name__", "").strip("_")
            if name in _FUNCTIONS and (call := _read(func, name, args, kwargs)):
                return self.activation(call, lambda: func(*args, **kwargs))
            if name in _FUNCTIONS - AMBIGUOUS and args and type(args[0]) not in _KNOWN_TYPES:
                self.unreadable(f"its {name} gets a {type(args[0]).__name__}")
            return self.operation(name, func, args, kwargs)
        finally:
            self.suspended -= 1

    def _formula(
        self, formula: Formula, values: Sequence[Any], inplace: bool, run: Callable[[], Tensor]
    ) -> Tensor:
        self.suspended += 1
        try:
            alone = _without_product(formula) if self.suspended == 1 else None
            if self.suspended == 1 and formula.noise is not None and RATE not in formula.variables:
                self.unreadable("its activation is random")
            if self.suspended == 1 and formula.reduces:
                self.unreadable("its activation reduces along rows")
            if alone is None or not is_float_tensor(values[0]):
                return run()
            x, *rest = values
            up = None if alone is formula else rest.pop()
            return self.activation(Call(alone, x, rest, inplace, up=up), run)
        finally:
            self.suspended -= 1


def is_float_tensor(value: object) -> bool:
    """Whether this is a plain strided floating-point tensor, and not a parameter."""
    return (
        isinstance(value, Tensor)
        and type(value) in (Tensor, Deferred)
        and value.is_floating_point()
        and value.layout == torch.strided
        and not value.is_nested
    )


@functools.lru_cache(maxsize=256)
def _without_product(formula: Formula) -> Formula | None:
    """The formula without its gate's product, or None for dropout, maxout and reductions."""
    inputs = [variable for variable in formula.variables if variable.op == "input"]
    if formula.noise is not None or formula.reduces or inputs[1:] not in ([], [UP]):
        return None
    if len(inputs) == 1:
        return formula
    body = formula.body
    is_product = body.op == "mul" and body.args[1] is UP
    alone = body.args[0] if is_product else substitute(body, {UP: ONE})
    return Formula(formula.variables[:-1], [alone])


def _read(func: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Call | None:
    """Trace a call of a torch activation, or return None if it has no formula."""
    kwargs = dict(kwargs)
    x, *others = args or [kwargs.pop("input", None)]
    if not is_float_tensor(x):
        return None
    # With invalid arguments, the real call raises torch's own error.
    with suppress(ValueError, TypeError, RuntimeError, IndexError):
        if name == "rrelu" and "training" in kwargs:
            kwargs["training"] = False  # Use the mean slope in place of the random ones.
        if name == "glu":
            up, gate = x.chunk(2, others[0] if others else kwargs.get("dim", -1))
            return Call(sigmoid.formula, gate, (), False, "sigmoid", up)
        if any(isinstance(each, Tensor) for each in (*others, *kwargs.values())):
            found = capture(lambda traced: call_traced(func, (traced, *others), kwargs), like=x)
        else:
            found = _captured(func, tuple(others), tuple(kwargs.items()))
        return Call(found.formula, x, found.tensors, found.inplace, name)
    return None


@functools.lru_cache(maxsize=256)
def _captured(func: Callable[..., Any], others: tuple[Any, ...], keywords: Any) -> Capture:
    return capture(lambda traced: call_traced(func, (traced, *others), dict(keywords)))
