"""The catalogue's names, and finding an activation by name or by formula."""

import functools
import re
import textwrap
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Unpack, overload

import numpy as np
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from nonlin.activations.activation import Activation, Function, define
from nonlin.activations.definition import Definition
from nonlin.activations.keywords import Keywords
from nonlin.formula import FormulaError
from nonlin.formula.errors import suggestion
from nonlin.formula.vocabulary import ACTIVATIONS, FUNCTIONS
from nonlin.kernels.plain import constant_to_compiler

_BY_NAME: dict[str, Activation] = {}
_NAME = re.compile(r"[A-Za-z_][\w-]*")

# Each gated unit's activation.
GATES = {
    "glu": "sigmoid",
    "bilinear": "identity",
    "reglu": "relu",
    "geglu": "gelu",
    "swiglu": "silu",
}
_OTHERS = """
    alpha_dropout clamped_swiglu cross_entropy dropout layer_norm linear_cross_entropy log_softmax
    maxout rms_norm softmax
"""
# The advice that `get` gives for the package's other functions, by normalised name.
_ADVICE = {
    **{name.replace("_", ""): f"Call nonlin.{name}." for name in _OTHERS.split()},
    **{
        name: f"Call nonlin.{name}, or give a FeedForward activation={gate!r} and gated=True."
        for name, gate in GATES.items()
    },
}


# The activations that compiled code has asked for. See `_resolve_for_dynamo`.
_COMPILED = SimpleNamespace()


class BuiltIn[**P](Activation[P]):
    """A member of the catalogue."""

    # A check of the parameters, and the requirement in words for the error message.
    requires: tuple[Callable[..., bool], str] | None = None

    if TYPE_CHECKING:

        @overload  # type: ignore[override]
        def __call__[Array: (Tensor, np.ndarray)](
            self, input: Array, *args: P.args, **kwargs: P.kwargs
        ) -> Array: ...
        @overload
        def __call__[Array: (Tensor, np.ndarray)](
            self, input: Array, *args: Any, inplace: bool, **kwargs: Unpack[Keywords]
        ) -> Array: ...
        @overload
        def __call__[Array: (Tensor, np.ndarray)](  # `inplace` may be positional.
            self, input: Array, /, *args: float | Tensor | None
        ) -> Array: ...
        def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    def __reduce__(self) -> tuple[Any, ...]:
        return get, (self.name,)

    def _check_numbers(self, *values: float) -> None:
        if self.requires is not None and not self.requires[0](*values):
            given = ", ".join(f"{n}={v}" for n, v in zip(self.defaults, values, strict=True))
            raise ValueError(f"{self.name} needs {self.requires[1]}, but got {given}.")


def built_in[**P](
    *aliases: str,
    derivative: Callable[..., Tensor] | None = None,
    requires: tuple[Callable[..., bool], str] | None = None,
    kind: type[BuiltIn] = BuiltIn,
) -> Callable[[Function[P]], BuiltIn[P]]:
    """Register a function in the catalogue, under its own name and under `aliases`."""

    def register(function: Function[P]) -> BuiltIn[P]:
        member = kind(*define(function, derivative), function.__doc__)
        member.aliases, member.requires = aliases, requires
        for name in (member.name, *aliases):
            _BY_NAME[_normalised(name)] = member
            if name not in FUNCTIONS and name != "linear":  # F.linear is not the identity.
                ACTIVATIONS[name] = member
        return member

    return register


def names() -> list[str]:
    """The names of the built-in pointwise activations, in alphabetical order."""
    return sorted({member.name for member in _BY_NAME.values()})


def get(name: str | Activation) -> Activation:
    """An activation by its name or alias, in any letter case, or from the text of a formula.

    >>> get("GELU_new")
    <activation gelu_tanh>
    >>> get("beta = 2; x * sigmoid(beta * x)").defaults
    {'beta': 2.0}
    """
    if isinstance(name, Activation):
        return name
    if not isinstance(name, str):
        raise TypeError(
            f"get takes a name or a formula's text, but got {name!r}. "
            "For a function, use nonlin.activation."
        )
    if is_dynamo_compiling():
        return getattr(_COMPILED, _resolve_for_dynamo(name))
    text = textwrap.dedent(name).strip()
    if _normalised(text) in _BY_NAME and text[0].isalpha():
        return _BY_NAME[_normalised(text)]
    if _normalised(text) in _ADVICE:
        raise FormulaError(f"{text!r} is not a pointwise activation. {_ADVICE[_normalised(text)]}")
    if _NAME.fullmatch(text) and "x" not in text.split("-"):
        known = {each for member in _BY_NAME.values() for each in (member.name, *member.aliases)}
        raise FormulaError(
            f"No activation is called {text[:60]!r}.{suggestion(text[:60], known)} "
            "nonlin.names() lists them."
        )
    return _from_text(text)


@constant_to_compiler
def _resolve_for_dynamo(name: str) -> str:
    """Store the activation in `_COMPILED`, and return the attribute's name.

    Dynamo cannot trace the parser or treat an `Activation` as a constant, but can read attributes.
    """
    attribute = f"text_{name.encode().hex()}"
    vars(_COMPILED).setdefault(attribute, get(name))
    return attribute


def _normalised(name: str) -> str:
    """LeakyReLU, leaky-relu and leaky_relu are one name."""
    return name.lower().replace("_", "").replace("-", "")


@functools.lru_cache(maxsize=128)
def _from_text(text: str) -> Activation:
    try:
        return Activation(text, Definition.of_text(text))
    except FormulaError as error:
        shown = text if len(text) <= 60 else f"{text[:57]}..."
        raise FormulaError(f"Cannot read the formula {shown!r}. {error}") from None
