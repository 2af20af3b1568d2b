"""A proxy for a tensor that records the operations applied to it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from nonlin.formula.errors import FormulaError
from nonlin.formula.graph import CONDITIONS, Node

_METADATA = frozenset({"shape", "ndim", "dim", "size", "is_cuda", "is_floating_point"})
_CASTS = {name: getattr(torch, name) for name in ("double", "half", "bfloat16", "int", "long")}


class Tracer(Protocol):
    """The object that a `Traced` value reports its operations to. `Recording` implements it."""

    has_rows: bool
    example: Tensor | None

    def node(self, value: Any) -> Node: ...

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Traced: ...

    def check_known(self, name: str) -> None: ...


def _method(name: str, swapped: bool = False) -> Callable[..., Any]:
    def method(self: Traced, *others: Any) -> Traced:
        return self.trace.call(name, *((*others, self) if swapped else (self, *others)))

    return method


class Traced:
    """A proxy with a tensor's pointwise operations. An in-place operation replaces its node."""

    def __init__(self, node: Node, trace: Tracer, is_alias: bool = False) -> None:
        self.node = node
        self.trace = trace
        # Whether a real tensor would share its memory with another.
        self.is_alias = is_alias

    @property
    def is_mask(self) -> bool:
        return self.node.op in CONDITIONS

    def become(self, other: Traced) -> Traced:
        """Take the value of `other`, as the result of an in-place operation."""
        if self.is_alias:
            raise FormulaError("It changes a tensor through .detach(). Use .detach().clone().")
        self.node = other.node
        return self

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        traced = next((each for each in (*args, *kwargs.values()) if isinstance(each, cls)), None)
        if traced is None:
            raise FormulaError(f"{name} works on a list or an index, which is not pointwise.")
        if name in ("to", "type_as", "expand_as") and isinstance(args[0], Tensor):
            return args[0]  # Kernels read each tensor in the dtype and shape that it has.
        is_operator = name.startswith("__") and name in vars(cls) and name != "__setitem__"
        if func is Tensor.where or (is_operator and not name.startswith("__i")):
            first = Traced(traced.trace.node(args[0]), traced.trace)
            return getattr(first, name)(*args[1:], **kwargs)
        name = name.removeprefix("special_").replace("_threshold", "threshold")
        _reject_reduction(name, args)
        return traced.trace.call(name, *args, **kwargs)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Traced:
        """Called for an operator that has a NumPy scalar on its left."""
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return self.trace.call(name, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in _METADATA and self.trace.example is not None:
            return getattr(self.trace.example, name)
        if name in _METADATA:
            raise FormulaError(f"It reads .{name}, but a formula sees one element at a time.")
        if name.startswith("_"):
            raise AttributeError(name)
        if name in _CASTS:
            return functools.partial(self.to, _CASTS[name])
        self.trace.check_known(name)
        return functools.partial(self.trace.call, name, self)

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.trace.example is None else self.trace.example.dtype

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.trace.example is None else self.trace.example.device

    def to(self, *targets: Any, **keywords: Any) -> Traced:
        """A cast to float32 or back to the input's dtype is a no-op, since kernels do both."""
        given = (*targets, *keywords.values())
        dtype = next((each for each in given if isinstance(each, torch.dtype)), self.dtype)
        if dtype == torch.bool:
            return self.bool()
        if self.is_mask:
            return self.clone()
        if dtype not in (torch.float32, self.dtype):
            raise FormulaError(
                f"It converts to {dtype}. A formula keeps its input's dtype: convert outside."
            )
        return self

    type = type_as = to

    def contiguous(self, *args: Any, **kwargs: Any) -> Traced:
        return self

    expand_as = contiguous

    def new_tensor(self, number: Any, **placement: Any) -> Traced:
        return self.full_like(number)

    def new_zeros(self, size: Any, **placement: Any) -> Traced:
        return self.zeros_like()

    def new_ones(self, size: Any, **placement: Any) -> Traced:
        return self.ones_like()

    def where(self, condition: Any, other: Any) -> Traced:
        return self.trace.call("where", condition, self, other)

    def max(self, *others: Any, **keywords: Any) -> Traced:
        _reject_reduction("max", (self, *others))
        return self.trace.call("max", self, *others, **keywords)

    def min(self, *others: Any, **keywords: Any) -> Traced:
        _reject_reduction("min", (self, *others))
        return self.trace.call("min", self, *others, **keywords)

    def __bool__(self) -> NoReturn:
        raise FormulaError(
            "A Python `if`, `and`, `or`, `min` or `max` cannot choose for each element. "
            "Use torch.where(condition, a, b), `&`, `|`, torch.minimum or torch.maximum."
        )

    def __float__(self) -> NoReturn:
        raise FormulaError(
            "It needs a Python number where the formula has a variable. "
            "Use torch's functions in place of math's or NumPy's, such as torch.sqrt. A parameter "
            "needs no torch.tensor, and a count can be an option, as in `terms: Literal[2, 3] = 2`."
        )

    def __getitem__(self, *index: Any) -> NoReturn:
        raise FormulaError("Indexing is not pointwise. For a mask, use torch.where(mask, a, b).")

    def __setitem__(self, mask: Any, value: Any) -> None:
        if not isinstance(mask, Traced) or not mask.is_mask:
            self.__getitem__(mask)
        self.masked_fill_(mask, value)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.__float__()

    __int__ = __index__ = __len__ = item = __float__
    __hash__ = object.__hash__

    __add__, __radd__, __iadd__ = _method("add"), _method("add", True), _method("add_")
    __sub__, __rsub__, __isub__ = _method("sub"), _method("sub", True), _method("sub_")
    __mul__, __rmul__, __imul__ = _method("mul"), _method("mul", True), _method("mul_")
    __pow__, __rpow__, __ipow__ = _method("pow"), _method("pow", True), _method("pow_")
    __truediv__, __rtruediv__, __itruediv__ = _method("div"), _method("div", True), _method("div_")
    __rdiv__, __idiv__ = __rtruediv__, __itruediv__
    __neg__, __pos__, __abs__ = _method("neg"), _method("clone"), _method("abs")
    __lt__, __le__, __gt__, __ge__ = _method("lt"), _method("le"), _method("gt"), _method("ge")
    __eq__, __ne__, __round__ = _method("eq"), _method("ne"), _method("round")
    __and__ = __rand__ = _method("logical_and")
    __or__ = __ror__ = _method("logical_or")
    __xor__ = __rxor__ = _method("bitwise_xor")
    __invert__ = _method("logical_not")
    __mod__ = __rmod__ = _method("remainder")
    __floordiv__ = __rfloordiv__ = _method("floor_divide")
    __matmul__ = __rmatmul__ = _method("matmul")


def call_traced(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Call a torch function or Tensor method with some `Traced` arguments."""
    if getattr(Tensor, func.__name__, None) is func:  # `self` must be a real tensor.
        return getattr(args[0], func.__name__)(*args[1:], **kwargs)
    return func(*args, **kwargs)


def _reject_reduction(name: str, args: tuple[Any, ...]) -> None:
    """In torch, the integer in max(x, 0) is a dimension."""
    if name in ("max", "min") and len(args) > 1 and isinstance(args[1], int):
        raise FormulaError(
            f"{name} along a dimension is not pointwise. For a bound, use x.clamp(low, high), "
            "and for the largest of a row x.amax(-1, keepdim=True)."
        )
