"""The `Activation` class, and the decorator that makes one from a function."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Concatenate, overload

from torch import Tensor

from nonlin.activations.base import ActivationBase
from nonlin.activations.definition import Definition, Derivatives
from nonlin.activations.module import ActivationModule
from nonlin.formula import FormulaError

if TYPE_CHECKING:
    from nonlin.activations.accuracy import AccuracyReport

# The type of a parameter.
type Value = float | Tensor


class Activation[**P](ActivationBase[P]):
    """A pointwise function with fused kernels. `nonlin.activation` makes one from a formula.

    Call it with a tensor or a NumPy array, then the formula's own arguments. A parameter is a
    number, or a tensor that broadcasts against the input and gets a gradient. `inplace=True`
    writes the result into the input.
    """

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
        from nonlin.activations import accuracy  # Imported late, to keep `import nonlin` fast.

        self.require_pointwise("check")
        return accuracy.check(self, **values)

    def __reduce__(self) -> tuple[Any, ...]:
        return Activation, (self.name, self._definition, self.__doc__)


type Function[**P] = Callable[Concatenate[Tensor, P], Tensor]


def define(function: Callable[..., Any], derivative: Derivatives | None) -> tuple[str, Definition]:
    """A function's name and definition. Errors name the function."""
    name = getattr(function, "__name__", type(function).__name__)
    try:
        return name, Definition.of_function(function, derivative)
    except FormulaError as error:
        raise FormulaError(f"{name} is not a formula that nonlin can fuse. {error}").with_traceback(
            error.__traceback__
        ) from None


@overload
def activation[**P](
    function: Function[P], /, *, derivative: Derivatives | None = None
) -> Activation[P]: ...
@overload
def activation[**P](
    *, derivative: Derivatives | None = None
) -> Callable[[Function[P]], Activation[P]]: ...
def activation(function: Any = None, /, *, derivative: Any = None) -> Any:
    """Turn a function, written in ordinary torch, into a fused `Activation`.

    >>> import torch
    >>> @activation
    ... def snake(x, alpha=1.0):
    ...     return x + torch.sin(alpha * x) ** 2 / alpha

    The first argument is the input. An argument with a numeric default, or no default, is a
    parameter. One that defaults to a bool or a `Literal` string is an option, on which the function
    may branch.

    The function may also take a mean, sum, amax, norm or var along the last dimension.

    `derivative` takes the same arguments, and replaces the derivative with respect to the input.
    It may also be a dict that maps "x" or a parameter's name to such a function.
    """
    if function is None:
        return lambda function: activation(function, derivative=derivative)
    if isinstance(function, Activation) and derivative is None:
        return function
    return Activation(*define(function, derivative), function.__doc__)
