"""A `torch.nn.Module` for any activation, with fixed or learned parameters."""

from __future__ import annotations

from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any, TypeGuard

import torch
from torch import Tensor

from nonlin.activations.base import ActivationBase
from nonlin.activations.channels import along, is_per_channel
from nonlin.activations.packing import Layout, halves
from nonlin.formula import Formula


class ActivationModule(torch.nn.Module):
    """An activation as a module. `Activation.module` builds one.

    Each of the activation's arguments is an attribute, and may be changed later. A number stays a
    number, a tensor becomes a buffer, and a name in `learn` becomes a `torch.nn.Parameter`.
    A one-dimensional tensor holds a value for each channel.

    Args:
        activation: The function to apply.
        learn: The names of the parameters to train.
        channels: Learn this many values of each, rather than a single one.
        dim: The input's channel dimension.
        inplace: Write the result into the input.
        **values: Fixed values, and the starting values of learned parameters.
    """

    def __init__(
        self,
        activation: ActivationBase,
        /,
        *,
        learn: str | Iterable[str] = (),
        channels: int | None = None,
        dim: int = 1,
        inplace: bool = False,
        **values: Any,
    ) -> None:
        super().__init__()
        learned = [learn] if isinstance(learn, str) else list(learn)
        _check_learned(activation, learned, channels)
        values = _complete(activation, values)
        for name in learned:
            activation.require_learnable(name, values)
        self.activation: Any = activation  # An `Activation`, whose file imports this one.
        self.dim = dim
        self.inplace = inplace
        self._names = tuple(values)
        for name, value in values.items():
            self._store(name, _parameter(name, value, channels) if name in learned else value)

    def _store(self, name: str, value: Any) -> None:
        if hasattr(self, name):
            raise ValueError(
                f"{self.activation.name} has a parameter called {name!r}, which is already an "
                "attribute of a module. Rename the parameter."
            )
        if isinstance(value, Tensor) and not isinstance(value, torch.nn.Parameter):
            self.register_buffer(name, value)
        else:
            setattr(self, name, value)

    def forward(self, input: Tensor) -> Tensor:
        return self.activation.along(self.dim, input, self.inplace, self._values())

    def gated(
        self, gate: Tensor, up: Tensor | None = None, layout: Layout | None = None, dim: int = -1
    ) -> Tensor:
        """As `Activation.gated`, with this module's values."""
        slices = halves(gate, up, layout, dim)
        if slices is not None and self.has_channels:
            first, second = slices.of(gate)  # The parameters have as many channels as one half.
            return self.gated(first, second)
        return self.activation.gated(gate, up, layout=layout, dim=dim, **self._shaped_values(gate))

    def bound(self, input: Tensor) -> tuple[Formula, list[Any]] | None:
        """As `Activation.bound`, with this module's values."""
        return self.activation.bound(**self._shaped_values(input))

    @property
    def has_channels(self) -> bool:
        return any(is_per_channel(getattr(self, name)) for name in self._names)

    def _shaped_values(self, input: Tensor) -> dict[str, Any]:
        return {name: along(value, input, self.dim) for name, value in self._values().items()}

    def _values(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in self._names}
        if "training" in self.activation.options:
            values["training"] = self.training
        return values

    def extra_repr(self) -> str:
        parts = [self.activation.name] if type(self) is ActivationModule else []
        values = {name: getattr(self, name) for name in self._names}
        parts += [f"{name}={_describe(value)}" for name, value in values.items()]
        if self.has_channels:
            parts.append(f"dim={self.dim}")
        if self.inplace:
            parts.append("inplace=True")
        return ", ".join(parts)


def is_plain_module(value: object) -> TypeGuard[ActivationModule]:
    """Whether this is an `ActivationModule` whose class does not override forward."""
    forward = getattr(type(value), "forward", None)
    return getattr(forward, "__wrapped__", forward) is ActivationModule.forward


def _check_learned(activation: ActivationBase, learned: list[str], channels: int | None) -> None:
    for name in learned:
        if name not in activation.defaults:
            raise ValueError(
                f"{activation.name} has no parameter {name!r} to learn. "
                f"Its parameters: {_listed(activation.defaults)}."
            )
    if channels is None:
        return
    if not isinstance(channels, Integral) or channels < 1:
        raise ValueError(f"channels must be a positive integer, but got {channels!r}.")
    if not learned:
        raise ValueError(
            f"channels={channels} sizes the learned parameters, but none is named. "
            f"Pass learn=[...] with any of: {_listed(activation.defaults)}."
        )


def _complete(activation: ActivationBase, values: dict[str, Any]) -> dict[str, Any]:
    """The given values, checked, with the defaults for the rest."""
    # The `training` option comes from the module's own flag, which train() and eval() set.
    options = {name: each for name, each in activation.options.items() if name != "training"}
    defaults = activation.defaults | {name: allowed[0] for name, allowed in options.items()}
    for name, value in values.items():
        if name not in defaults:
            raise TypeError(
                f"A {activation.name} module takes no {name!r}. It takes: {_listed(defaults)}."
            )
        if name in options and value not in options[name]:
            raise ValueError(f"{name} must be one of {options[name]}, but got {value!r}.")
    complete = defaults | values
    for name in activation.defaults:
        if not isinstance(complete[name], Real | Tensor):
            raise TypeError(
                f"{activation.name} needs a number or a tensor for {name}, but got "
                f"{complete[name]!r}. Pass one, as in module({name}=0.25)."
            )
    return complete


def _parameter(name: str, start: float | Tensor, channels: int | None) -> torch.nn.Parameter:
    value = torch.as_tensor(start if isinstance(start, Tensor) else float(start)).detach()
    if not value.is_floating_point():
        value = value.to(torch.get_default_dtype())
    if channels is not None:
        if value.shape not in ((), (1,), (channels,)):
            raise ValueError(
                f"{name} has shape {tuple(value.shape)}, but channels={channels}. "
                f"Start it from one number or from {channels}."
            )
        value = value.expand(channels)
    return torch.nn.Parameter(value.clone())


def _describe(value: Any) -> str:
    if not isinstance(value, Tensor):
        return repr(value)
    kind = "learned" if isinstance(value, torch.nn.Parameter) else "tensor"
    return f"{kind}{list(value.shape) or ''}"


def _listed(names: Iterable[str]) -> str:
    return ", ".join(names) or "none"
