"""Calling an activation: binding its arguments, and dispatching to a kernel or the fallback."""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

from nonlin.activations import arrays, channels
from nonlin.activations.arguments import Arguments, Bound, are_numbers
from nonlin.activations.definition import Definition
from nonlin.activations.packing import Layout, halves
from nonlin.formula import Formula, FormulaError
from nonlin.formula.graph import substitute
from nonlin.formula.traced import Traced
from nonlin.formula.writing import write_number
from nonlin.ops import uses_kernel
from nonlin.ops.dispatch_cache import DispatchCache, run_prepared
from nonlin.ops.elementwise import prepare_pointwise
from nonlin.ops.in_place import through_a_copy
from nonlin.ops.observing import call_observer, is_observed
from nonlin.ops.packed import prepare_packed
from nonlin.ops.row_formulas import prepare_row_formula


class ActivationBase[**P]:
    """The calls of an `Activation`, on which its module and its accuracy check are built."""

    def __init__(self, name: str, definition: Definition, doc: str | None = None) -> None:
        self.name = self.__name__ = name
        self.__doc__ = doc
        self.aliases: tuple[str, ...] = ()
        self.defaults, self.options = definition.defaults, definition.options
        self._definition = definition
        self._arguments = Arguments(name, definition)
        # Each entry point has its own cache, since a shorter key is faster to look up.
        self._calls = DispatchCache(partial(self._prepare, None, False))
        self._calls_in_place = DispatchCache(partial(self._prepare, None, True))
        self._calls_along = DispatchCache(self._prepare)
        self._bound_calls = DispatchCache(self._apply)
        self._gated_calls = DispatchCache(self._prepare_gated)
        self._default_options = tuple(choices[0] for choices in self.options.values())
        default = definition.folded.get(self._default_options)
        # The formula of the input alone, with every default folded in, if all have one.
        self.default_formula = default.value if default and default.slope else None

    @overload
    def __call__[Array: (Tensor, np.ndarray)](
        self, input: Array, *args: P.args, **kwargs: P.kwargs
    ) -> Array: ...
    @overload
    def __call__[Array: (Tensor, np.ndarray)](
        self, input: Array, *args: Any, inplace: bool, **kwargs: Any
    ) -> Array: ...
    @overload
    def __call__[Array: (Tensor, np.ndarray)](  # `inplace` may follow the parameters by position.
        self, input: Array, /, *args: float | Tensor | None
    ) -> Array: ...
    def __call__(self, *args: Any, inplace: Any = False, **kwargs: Any) -> Any:
        return (self._calls_in_place if inplace else self._calls).call(args, kwargs)

    def along(self, dim: int, input: Tensor, inplace: bool, values: dict[str, Any]) -> Tensor:
        """The call that modules make: a 1-D parameter has a value for each channel along `dim`."""
        return self._calls_along.call((dim, inplace, input), values)

    def derivative[Array: (Tensor, np.ndarray)](
        self, input: Array, *args: P.args, **kwargs: P.kwargs
    ) -> Array:
        """The derivative at each element of the input, itself differentiable."""
        self.require_pointwise("derivative")
        bound: Bound = self._bind(args, kwargs)
        call = (bound.forms.slope, None, bound.inplace, input, *bound.values)
        return self._bound_calls.call(call)

    def gated[Array: (Tensor, np.ndarray)](
        self,
        gate: Array,
        up: Array | None = None,
        *args: Any,
        layout: Layout | None = None,
        dim: int = -1,
        **kwargs: Any,
    ) -> Array:
        """activation(gate) · up, in one kernel.

        Without `up`, `gate` holds both along `dim`, and `layout` says where the activated half
        is: "first", "second", or "interleaved" at the even positions.
        """
        return self._gated_calls.call((gate, up, layout, dim, *args), kwargs)

    def bound(self, *args: Any, **kwargs: Any) -> tuple[Formula, list[Any]] | None:
        """The formula and the parameter values for these arguments, for fusing into a kernel.

        None if a call with these arguments does more than run one pointwise kernel.
        """
        if not args and not kwargs and self.default_formula is not None:
            return self.default_formula, []
        forms, values, inplace = self._bind(args, kwargs)
        is_plain = forms.slope is not None and not inplace
        return (forms.value, values) if is_plain and uses_kernel(*values) else None

    def require_pointwise(self, user: str) -> None:
        if any(each.slope is None for each in self._definition.general.values()):
            raise ValueError(
                f"{user} needs a pointwise activation, but {self.name} reduces along rows."
            )

    def require_learnable(self, name: str, options: dict[str, Any]) -> None:
        if not self._definition.is_learnable(name, options):
            raise ValueError(
                f"{self.name} cannot learn {name}: its derivative is zero everywhere. Give a "
                f"surrogate, as in nonlin.activation(f, derivative={{{name!r}: surrogate}})."
            )

    @property
    def formula(self) -> Formula:
        """The graph, with the parameters as variables and each option at its default."""
        return self._definition.general[self._default_options].value

    @property
    def text(self) -> str:
        """The formula as text, from which `nonlin.get` makes an equal activation."""
        declared = [
            f"{name} = {None if default is None else write_number(default)}"
            for name, default in self.defaults.items()
        ]
        return "; ".join([*declared, self.formula.text])

    @property
    def __signature__(self) -> inspect.Signature:
        return self._arguments.signature()

    def __repr__(self) -> str:
        return f"<activation {self.name}>"

    def _prepare(
        self, dim: int | None, inplace: bool, /, input: Any, *args: Any, **kwargs: Any
    ) -> Any:
        forms, values, inplace = self._bind(args, kwargs, inplace)
        return self._apply(forms.value, dim, inplace, input, *values)

    def _prepare_gated(
        self, gate: Any, up: Any, layout: Layout | None, dim: int, /, *args: Any, **kwargs: Any
    ) -> Any:
        slices = halves(gate, up, layout, dim)
        fuses = isinstance(gate, Tensor) and uses_kernel(*([gate] if up is None else [gate, up]))
        bound = self.bound(*args, **kwargs) if fuses else None
        if bound is None:
            first, second = (gate, up) if slices is None else slices.of(gate)
            return self(first, *args, **kwargs) * second
        formula, values = bound
        if slices is None:
            return prepare_pointwise(formula.gated(), (gate, *values, up))
        return prepare_packed(formula.gated(), gate, slices, *values)

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any], inplace: bool = False) -> Bound:
        bound = self._arguments.bind(args, kwargs, inplace)
        if bound.values and are_numbers(bound.values):
            self._check_numbers(*bound.values)
        return bound

    def _check_numbers(self, *values: float) -> None:
        """Subclasses raise here for parameters at which the function is not defined."""

    def _apply(
        self, formula: Formula, dim: int | None, inplace: bool, input: Any, *values: Any
    ) -> Any:
        """The result, or the prepared call of a kernel."""
        if isinstance(input, (np.ndarray, np.generic)):
            tensor = arrays.as_tensor(np.asarray(input), to_write=inplace)
            result = self._bound_calls.call((formula, dim, inplace, tensor, *values))
            return arrays.as_array(result, input if inplace else None)
        is_traced = any(isinstance(each, Traced) for each in (input, *values))
        if not is_traced and not isinstance(input, (Tensor, torch.fx.Proxy)):
            raise TypeError(
                f"{self.name} takes a tensor or a NumPy array, but got {type(input).__name__}. "
                "Convert it with torch.as_tensor."
            )
        shaped = [self._shaped(value, input, dim) for value in values]
        if is_traced:
            return _inline(formula, [input, *shaped], inplace)
        for name, value in zip(self.defaults, shaped):  # noqa: B905
            if isinstance(value, Tensor) and isinstance(input, Tensor):
                channels.check_broadcast(self.name, name, value, input)
        if formula.reduces:
            return _along_rows(formula, [input, *shaped], inplace)
        sources = (input, *values) if values else ()
        return prepare_pointwise(formula, (input, *shaped), inplace, sources)

    def _shaped(self, value: Any, input: Any, dim: int | None) -> Any:
        """A parameter in the shape in which it broadcasts against the input."""
        return value if dim is None else channels.along(value, input, dim)


def _along_rows(formula: Formula, values: list[Any], inplace: bool) -> Any:
    if is_observed():
        return call_observer(
            formula, values, inplace, lambda: run_prepared(_along_rows(formula, values, inplace))
        )
    if not inplace:
        return prepare_row_formula(formula, values)
    return through_a_copy(
        lambda *copied: run_prepared(prepare_row_formula(formula, copied)), values
    )


def _inline(formula: Formula, values: list[Any], inplace: bool) -> Traced:
    """Inline an activation that is called while another formula is being traced."""
    trace = next(value.trace for value in values if isinstance(value, Traced))
    if formula.reduces and not trace.has_rows:
        raise FormulaError(
            "It calls an activation that reduces along rows, so it is not pointwise."
        )
    nodes = dict(zip(formula.variables, map(trace.node, values), strict=True))
    result = Traced(substitute(formula.body, nodes), trace)
    return values[0].become(result) if inplace else result
