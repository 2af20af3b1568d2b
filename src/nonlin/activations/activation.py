"""An activation: one definition, and all that follows from it."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeAlias, TypeVar, overload

import numpy as np
import torch
from torch import Tensor

from nonlin.activations import arrays
from nonlin.activations.definition import Definition, Forms
from nonlin.activations.module import ActivationModule
from nonlin.activations.packing import Layout, halves
from nonlin.formula import Formula, FormulaError
from nonlin.formula.errors import suggestion
from nonlin.formula.graph import substitute
from nonlin.formula.traced import Traced
from nonlin.formula.writing import write_number
from nonlin.ops import pointwise, uses_kernel
from nonlin.ops.packed import pointwise_packed

if TYPE_CHECKING:
    from nonlin.activations.accuracy import AccuracyReport

P = ParamSpec("P")
Array = TypeVar("Array", Tensor, np.ndarray)
# What a parameter may be.
Value: TypeAlias = float | Tensor

_TENSOR_LIKE = (Tensor, Traced, torch.fx.Proxy)


class Activation(Generic[P]):
    """A pointwise function with fused kernels. `nonlin.activation` makes one from a formula.

    Call it with a tensor or a NumPy array, then the formula's own arguments. A parameter is a
    number, or a tensor that broadcasts against the input and gets a gradient. `inplace=True`
    writes the result into the input.
    """

    def __init__(self, name: str, definition: Definition, doc: str | None = None) -> None:
        self.name = self.__name__ = name
        self.__doc__ = doc
        self.aliases: tuple[str, ...] = ()
        self.defaults, self.options = definition.defaults, definition.options
        self._definition = definition
        self._arguments = (*definition.arguments, "inplace")
        self._usual_choice = tuple(choices[0] for choices in self.options.values())
        self._usual_values: list[Any] = list(self.defaults.values())
        usual_by_name = self.defaults | dict(zip(self.options, self._usual_choice, strict=True))
        self._usual = tuple(usual_by_name[name] for name in definition.arguments)
        self._usual_types = tuple(map(type, self._usual))
        # The types of the arguments in the calls that give every parameter as a float, or none.
        self._float_calls = [] if self.options else [(float,) * len(self.defaults)]
        self._float_calls += [()] * (None not in self._usual)
        usual = definition.folded.get(self._usual_choice)
        # The formula of the input alone, with every default folded in, if all have one.
        self.usual_formula = usual.value if usual else None

    @overload
    def __call__(self, input: Array, *args: P.args, **kwargs: P.kwargs) -> Array: ...
    @overload
    def __call__(self, input: Array, *args: Any, inplace: bool, **kwargs: Any) -> Array: ...
    def __call__(self, input: Any, *args: Any, inplace: Any = False, **kwargs: Any) -> Any:
        if not kwargs and type(input) is Tensor:
            if not args and self.usual_formula is not None:
                return pointwise(self.usual_formula, input, inplace=inplace)
            types = tuple(map(type, args))
            if types == self._usual_types and args == self._usual and self.usual_formula:
                return pointwise(self.usual_formula, input, inplace=inplace)
            if types in self._float_calls:
                self._check_numbers(*args)
                return pointwise(self.formula, input, *args, inplace=inplace)
        forms, values, positional_inplace = self._bind(args, kwargs)
        return self._apply(forms.value, input, values, inplace or positional_inplace)

    def derivative(self, input: Array, *args: P.args, **kwargs: P.kwargs) -> Array:
        """The slope at each element of the input, itself differentiable."""
        forms, values, inplace = self._bind(args, kwargs)
        return self._apply(forms.slope, input, values, inplace)

    def gated(
        self,
        gate: Array,
        up: Array | None = None,
        *args: Any,
        layout: Layout | None = None,
        dim: int = -1,
        **kwargs: Any,
    ) -> Array:
        """activation(gate) · up, in one pass.

        Without `up`, `gate` holds both along `dim`, and `layout` says where the activated half
        is: "first", "second", or "interleaved" at the even positions.
        """
        cut = halves(gate, up, layout, dim)
        tensors: list[Any] = [gate] if up is None else [gate, up]
        fuses = isinstance(gate, Tensor) and uses_kernel(*tensors)
        bound = self.bound(*args, **kwargs) if fuses else None
        if bound is None:
            first: Any
            first, second = tensors if cut is None else cut(tensors[0])
            return self(first, *args, **kwargs) * second
        formula, values = bound
        if cut is None:
            return pointwise(formula.gated(), gate, *values, up)  # type: ignore[return-value]
        return pointwise_packed(formula.gated(), tensors[0], cut, *values)  # type: ignore[return-value]

    def bound(self, *args: Any, **kwargs: Any) -> tuple[Formula, list[Any]] | None:
        """The formula for these arguments and its parameters' values, to fuse with more.

        None if a call does more than apply a kernel.
        """
        if not args and not kwargs and self.usual_formula is not None:
            return self.usual_formula, []
        forms, values, inplace = self._bind(args, kwargs)
        return (forms.value, values) if not inplace and uses_kernel(*values) else None

    def module(
        self,
        *,
        learn: str | Iterable[str] = (),
        channels: int | None = None,
        dim: int = 1,
        inplace: bool = False,
        **values: Any,
    ) -> ActivationModule:
        """A `torch.nn.Module` that applies this activation.

        Args:
            learn: The names of the parameters to train.
            channels: Learn this many values of each, along the input's dimension `dim`.
            inplace: Write the result into the input.
            **values: Fixed values, and the starting values of learned parameters.
        """
        return ActivationModule(
            self, learn=learn, channels=channels, dim=dim, inplace=inplace, **values
        )

    def check(self, **values: Any) -> AccuracyReport:
        """Measure the error of the value and the derivative, and find the worst inputs."""
        from nonlin.activations import accuracy

        return accuracy.check(self, **values)

    @property
    def formula(self) -> Formula:
        """The graph, with the parameters as variables and each option at its default."""
        return self._definition.general[self._usual_choice].value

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
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        given = zip(self._arguments, (*self._usual, False), strict=True)
        usual = {name: value for name, value in given if value is not None}
        return inspect.Signature(
            [
                inspect.Parameter(name, kind, default=usual.get(name, inspect.Parameter.empty))
                for name in ("input", *self._arguments)
            ],
            __validate_parameters__=False,
        )

    def __repr__(self) -> str:
        return f"<activation {self.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Activation, (self.name, self._definition, self.__doc__)

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Forms, list[Any], bool]:
        """The formulas for these arguments, their parameters' values, and `inplace`."""
        given = dict(zip(self._arguments, args))  # noqa: B905
        for name in kwargs:
            if name not in self._arguments or name in given:
                raise self._unexpected(name)
        if len(args) > len(self._arguments):
            raise TypeError(f"{self._usage()} got {len(args) + 1} arguments.")
        given.update(kwargs)

        choice = self._usual_choice
        if self.options:
            choice = tuple([self._option(name, given) for name in self.options])
        values: list[Any] = [given.get(name, default) for name, default in self.defaults.items()]
        are_floats = True
        for index, value in enumerate(values):
            if type(value) is not float:
                values[index] = self._parameter(list(self.defaults)[index], value)
                are_floats = are_floats and isinstance(values[index], float)
        inplace = given.get("inplace", False)
        if are_floats and values == self._usual_values:
            return self._definition.folded[choice], [], inplace
        if are_floats:
            self._check_numbers(*values)
        return self._definition.general[choice], values, inplace

    def _option(self, name: str, given: dict[str, Any]) -> Any:
        choices = self.options[name]
        value = given.get(name, choices[0])
        if value not in choices:
            raise ValueError(f"{self.name}: {name} must be one of {choices}, but got {value!r}.")
        return value

    def _parameter(self, name: str, value: Any) -> Any:
        if isinstance(value, _TENSOR_LIKE):
            return value
        if isinstance(value, np.ndarray):
            return arrays.as_tensor(value)
        if isinstance(value, numbers.Real):
            return float(value)
        got = "nothing" if value is None else f"{type(value).__name__} {value!r:.40}"
        raise TypeError(f"{self._usage()} needs a number or a tensor for {name}, but got {got}.")

    def _check_numbers(self, *values: float) -> None:
        """Refuse parameters for which the function is not defined."""

    def _apply(self, formula: Formula, input: Any, values: list[Any], inplace: bool) -> Any:
        if isinstance(input, (Tensor, torch.fx.Proxy)) and not _any_traced(values):
            for name, value in zip(self.defaults, values):  # noqa: B905
                if isinstance(value, Tensor) and isinstance(input, Tensor):
                    self._check_fit(name, value, input)
            return pointwise(formula, input, *values, inplace=inplace)
        if isinstance(input, (np.ndarray, np.generic)):
            tensor = arrays.as_tensor(np.asarray(input), to_write=inplace)
            result = self._apply(formula, tensor, values, inplace)
            return arrays.as_array(result, input if inplace else None)
        if not _any_traced([input, *values]):
            raise TypeError(
                f"{self.name} takes a tensor or a NumPy array, but got {type(input).__name__}. "
                "Convert it with torch.as_tensor."
            )
        return _inline(formula, [input, *values], inplace)

    def _check_fit(self, name: str, value: Tensor, input: Tensor) -> None:
        for own, other in zip(reversed(value.shape), reversed(input.shape)):  # noqa: B905
            if own != 1 and other != 1 and own != other:
                raise ValueError(
                    f"{self.name}: {name} of shape {tuple(value.shape)} does not broadcast against "
                    f"the input's {tuple(input.shape)}. Shapes line up from the right, so give a "
                    f"per-channel tensor trailing ones, as in {name}.view(-1, 1, 1)."
                )

    def _usage(self) -> str:
        return f"{self.name}{self.__signature__}"

    def _unexpected(self, name: str) -> TypeError:
        if name in self._arguments:
            return TypeError(f"{self._usage()} got {name} twice.")
        return TypeError(f"{self._usage()} takes no {name!r}.{suggestion(name, self._arguments)}")


def _any_traced(values: list[Any]) -> bool:
    for value in values:  # noqa: SIM110 (a generator would take longer than the test)
        if isinstance(value, Traced):
            return True
    return False


def _inline(formula: Formula, values: list[Any], inplace: bool) -> Traced:
    """Called inside another formula, an activation becomes part of it."""
    trace = next(value.trace for value in values if isinstance(value, Traced))
    nodes = dict(zip(formula.variables, map(trace.node, values), strict=True))
    result = Traced(substitute(formula.body, nodes), trace)
    return values[0].become(result) if inplace else result


Function: TypeAlias = Callable[Concatenate[Tensor, P], Tensor]


def define(
    function: Callable[..., Any], slope: Callable[..., Any] | None
) -> tuple[str, Definition]:
    """A function's name and definition. Errors name the function."""
    name = getattr(function, "__name__", type(function).__name__)
    try:
        return name, Definition.of_function(function, slope)
    except FormulaError as error:
        raise FormulaError(f"{name} is not a formula that nonlin can fuse. {error}").with_traceback(
            error.__traceback__
        ) from None


@overload
def activation(
    function: Function[P], /, *, derivative: Callable[..., Tensor] | None = None
) -> Activation[P]: ...
@overload
def activation(
    *, derivative: Callable[..., Tensor] | None = None
) -> Callable[[Function[P]], Activation[P]]: ...
def activation(function: Any = None, /, *, derivative: Any = None) -> Any:
    """Turn a pointwise function, written in ordinary torch, into a fused `Activation`.

    >>> @activation
    ... def snake(x, alpha=1.0):
    ...     return x + torch.sin(alpha * x) ** 2 / alpha

    The first argument is the input. One with a number for a default, or with none, is a parameter.
    One with a bool or a `Literal` string is an option, on which the function may branch.

    `derivative` takes the same arguments, and replaces the derived slope along the input.
    """
    if function is None:
        return lambda function: activation(function, derivative=derivative)
    if isinstance(function, Activation) and derivative is None:
        return function
    return Activation(*define(function, derivative), function.__doc__)
