"""The stand-in for a tensor that records what a function does to it."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from nonlin.formula.errors import FormulaError, suggestion
from nonlin.formula.graph import Node, constant
from nonlin.formula.vocabulary import ACTIVATIONS, FUNCTIONS, as_number

_DESCRIPTIONS = frozenset({"shape", "ndim", "dim", "size", "is_cuda", "is_floating_point"})


class Trace:
    """What the values of one recording share. Its subclass in `capture` admits real tensors."""

    # The tensor whose shape and dtype the function may ask for, if there is one.
    example: Tensor | None = None

    def node(self, value: Any) -> Node:
        """The graph of anything that may stand in a formula."""
        if isinstance(value, Traced):
            return as_number(value.node)
        if isinstance(value, Tensor):
            return self.tensor(value)
        if isinstance(value, numbers.Real):
            return constant(float(value))
        raise FormulaError(f"A formula works on tensors and numbers, but got {value!r}.")

    def tensor(self, tensor: Tensor) -> Node:
        if tensor.numel() != 1 or tensor.requires_grad or isinstance(tensor, torch.nn.Parameter):
            raise FormulaError(
                f"It uses a tensor of shape {tuple(tensor.shape)} from outside. "
                "Make that an argument, as in `def f(x, alpha=1.0)`, and pass the tensor."
            )
        return constant(tensor.item())

    def check_operation(self) -> None:
        if not torch.is_grad_enabled():
            raise FormulaError(
                "Part of it runs without gradients, in no_grad or an autograd.Function. Use "
                ".detach(), or state the slope with `nonlin.activation(f, derivative=...)`."
            )

    def call(self, name: str, *args: Any, **kwargs: Any) -> Traced:
        """Record the function that torch or the catalogue knows by `name`."""
        self.check_operation()
        if name.endswith("_") and args:
            if not isinstance(args[0], Traced):
                raise FormulaError(f"{name} writes into a real tensor. Use {name[:-1]}.")
            return args[0].become(self.call(name[:-1], *args, **kwargs))
        if name in ACTIVATIONS and args:
            first = args[0] if isinstance(args[0], Traced) else Traced(self.node(args[0]), self)
            return ACTIVATIONS[name](first, *args[1:], **kwargs)
        if name not in FUNCTIONS:
            raise unsupported(name)
        nodes = {key: self._argument(key, value) for key, value in kwargs.items()}
        try:
            return Traced(
                FUNCTIONS[name](*[self._argument("", arg) for arg in args], **nodes), self
            )
        except (TypeError, AttributeError):
            given = ", ".join([*["..."] * len(args), *[f"{key}=..." for key in kwargs]])
            raise FormulaError(f"{name}({given}) has the wrong arguments for {name}.") from None

    def _argument(self, key: str, value: Any) -> Any:
        is_setting = key in ("dtype", "device", "memory_format", "requires_grad", "rounding_mode")
        return value if is_setting or value is None else self.node(value)


def unsupported(name: str) -> FormulaError:
    hint = suggestion(name, FUNCTIONS.keys() | ACTIVATIONS.keys())
    return FormulaError(
        f"{name} is not a pointwise operation that nonlin knows.{hint} "
        "Write it with those listed in docs/formulas.md, or apply it outside the formula."
    )


def _method(name: str, swapped: bool = False) -> Callable[..., Any]:
    def method(self: Traced, *others: Any) -> Traced:
        return self.trace.call(name, *((*others, self) if swapped else (self, *others)))

    return method


class Traced:
    """A tensor as far as pointwise operations go. In-place ones change the node that it holds."""

    __array_ufunc__ = None  # A NumPy scalar on the left then defers to the operators here.

    def __init__(self, node: Node, trace: Trace) -> None:
        self.node = node
        self.trace = trace

    def become(self, other: Traced) -> Traced:
        self.node = other.node
        return self

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if not args and "input" in kwargs:
            args = (kwargs.pop("input"),)
        name = func.__name__
        traced = next((each for each in (*args, *kwargs.values()) if isinstance(each, cls)), None)
        if traced is None:
            raise unsupported(name)
        if name.startswith("__") and not name.startswith("__i") and name in vars(cls):
            return vars(cls)[name](Traced(traced.trace.node(args[0]), traced.trace), *args[1:])
        if name in ("to", "type_as") and isinstance(args[0], Tensor):
            return args[0]  # Kernels read each tensor in the dtype that it has.
        name = name.removeprefix("special_").removeprefix("_").replace("log_sigmoid", "logsigmoid")
        if name == "max" or name == "min":
            _refuse_reduction(name, args)
        return traced.trace.call(name, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in _DESCRIPTIONS and self.trace.example is not None:
            return getattr(self.trace.example, name)
        if name in _DESCRIPTIONS:
            raise FormulaError(f"It reads .{name}, but a formula sees one element at a time.")
        if name.startswith("_"):
            raise AttributeError(name)
        if name.removesuffix("_") not in FUNCTIONS.keys() | ACTIVATIONS.keys():
            raise unsupported(name)
        return functools.partial(self.trace.call, name, self)

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.trace.example is None else self.trace.example.dtype

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.trace.example is None else self.trace.example.device

    def to(self, *targets: Any, **keywords: Any) -> Traced:
        """Casts to float32 and back to the input's dtype are what a kernel does anyway."""
        for dtype in (*targets, *keywords.values()):
            if isinstance(dtype, torch.dtype) and dtype not in (torch.float32, self.dtype):
                raise FormulaError(
                    f"It converts to {dtype}. A formula keeps its input's dtype: convert outside."
                )
        return self if as_number(self.node) is self.node else self.clone()

    type = type_as = contiguous = to

    def new_tensor(self, number: Any, **placement: Any) -> Traced:
        return self.full_like(number)

    def where(self, condition: Any, other: Any) -> Traced:
        return self.trace.call("where", condition, self, other)

    def max(self, *others: Any, **keywords: Any) -> Traced:
        _refuse_reduction("max", (self, *others))
        return self.trace.call("max", self, *others, **keywords)

    def min(self, *others: Any, **keywords: Any) -> Traced:
        _refuse_reduction("min", (self, *others))
        return self.trace.call("min", self, *others, **keywords)

    def __bool__(self) -> NoReturn:
        raise FormulaError(
            "A Python `if`, `and`, `or`, `min` or `max` cannot choose for each element. "
            "Use torch.where(condition, a, b), `&`, `|`, torch.minimum or torch.maximum."
        )

    def __float__(self) -> NoReturn:
        raise FormulaError(
            "It needs a Python number where the formula has a variable. "
            "Use torch's functions in place of math's or NumPy's, such as torch.sqrt."
        )

    def __getitem__(self, *index: Any) -> NoReturn:
        raise FormulaError("Indexing is not pointwise. For a mask, use torch.where(mask, a, b).")

    __int__ = __index__ = item = __float__
    __setitem__ = __getitem__
    __hash__ = object.__hash__

    __add__, __radd__, __iadd__ = _method("add"), _method("add", True), _method("add_")
    __sub__, __rsub__, __isub__ = _method("sub"), _method("sub", True), _method("sub_")
    __mul__, __rmul__, __imul__ = _method("mul"), _method("mul", True), _method("mul_")
    __pow__, __rpow__, __ipow__ = _method("pow"), _method("pow", True), _method("pow_")
    __truediv__, __rtruediv__, __itruediv__ = _method("div"), _method("div", True), _method("div_")
    __neg__, __pos__, __abs__ = _method("neg"), _method("clone"), _method("abs")
    __lt__, __le__, __gt__, __ge__ = _method("lt"), _method("le"), _method("gt"), _method("ge")
    __eq__, __ne__ = _method("eq"), _method("ne")
    __and__, __or__ = _method("logical_and"), _method("logical_or")
    __invert__ = _method("logical_not")
    __mod__, __floordiv__, __matmul__ = _method("%"), _method("//"), _method("@")


def _refuse_reduction(name: str, args: tuple[Any, ...]) -> None:
    """In torch, the integer in max(x, 0) is a dimension."""
    if len(args) > 1 and isinstance(args[1], int):
        raise FormulaError(
            f"{name} along a dimension is not pointwise. For a bound, use x.clamp(min=..., max=...)."
        )
