"""Tracking which layer or activation each tensor of a forward pass came from."""

import weakref
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Parameter

_LINEAR = frozenset({"linear", "addmm", "matmul", "mm"})
_CONVOLUTIONS = frozenset(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3))
_NORMS = {"batch_norm": 1, "group_norm": 1, "instance_norm": 1, "layer_norm": -1, "rms_norm": -1}
_REORDERING = frozenset({"permute", "transpose", "movedim", "swapaxes", "einsum", "t"})
_SUMS, _PRODUCTS = frozenset({"add", "iadd", "radd"}), frozenset({"mul", "imul", "rmul"})


class Role(StrEnum):
    """What surrounds an activation site."""

    GATE = auto()  # Its output multiplies other data.
    NORMALISED = auto()  # A norm comes before it.
    HIDDEN = auto()  # A layer with weights comes after it.
    RECURRENT = auto()  # It is inside a recurrent layer.
    UNUSED = auto()  # No call has consumed its output.


@dataclass(eq=False)
class Weights:
    """The parameters between two activations, which set the scale of the second one's input."""

    weight: Parameter
    fan_in: float
    biases: list[Tensor]
    # A norm's scale.
    scales: list[Tensor] = field(default_factory=list)
    # Whether the output is added to a skip connection.
    ends_branch: bool = False


class Origin(NamedTuple):
    # The feature or channel dimension, or None if it is not known.
    dim: int | None = None
    units: int = 0
    weights: Weights | None = None
    is_normalised: bool = False
    # Whether only shifts, scaling, views and norms have followed the layer.
    is_direct: bool = False
    # The roles of the activation site whose output this is.
    roles: set[Role] | None = None

    @property
    def is_layer(self) -> bool:
        return self.is_direct and self.weights is not None

    def unit_dim(self, x: Tensor) -> int:
        """The dimension of units. If unknown, 4 or more dimensions are taken as an image."""
        return (self.dim or (1 if x.ndim >= 4 else -1)) % x.ndim


class Origins:
    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[Tensor], Origin]] = {}
        self.layers: list[Weights] = []

    def __setitem__(self, tensor: Tensor, origin: Origin) -> None:
        self._known[id(tensor)] = weakref.ref(tensor), origin

    def get(self, value: object) -> Origin | None:
        entry = self._known.get(id(value))
        return entry[1] if entry is not None and entry[0]() is value else None

    def note_nonlinear(self, result: Tensor, origin: Origin | None) -> None:
        """Record that `result` is a nonlinear pointwise function of a tensor with this origin."""
        if origin is not None:
            self[result] = Origin(origin.dim, origin.units)

    def note(self, name: str, args: Any, kwargs: dict[str, Any], result: Tensor) -> None:
        """Record the origin of the result of a torch function."""
        if not result.ndim or result.is_nested:
            return
        if name in _LINEAR or name in _CONVOLUTIONS:
            self[result] = self._layer(name, [*args, *kwargs.values()], result)
            return
        sources = [origin for arg in args[:2] if (origin := self.get(arg)) is not None]
        if name in _NORMS:
            self[result] = _after_norm(_NORMS[name], sources, kwargs, result)
        elif len(sources) == 2 and (name in _SUMS or name in _PRODUCTS):
            self[result] = _propagated(self._joined(name, sources), name, result)
        elif sources:
            origin = sources[0]
            if origin.is_direct and origin.weights and name in _SUMS:
                origin.weights.biases += [arg for arg in args if isinstance(arg, Parameter)]
            self[result] = _propagated(origin, name, result)

    def _layer(self, name: str, values: list[Any], result: Tensor) -> Origin:
        dim = -1 if name in _LINEAR else 1
        if dim == 1 and result.ndim < int(name[-2]) + 2:
            dim = 0  # One image without a batch.
        units = result.shape[dim]
        parameters = [each for each in values if isinstance(each, Parameter)]
        weight = next((each for each in parameters if each.ndim > 1), None)
        weights = None
        if weight is not None and result.numel():
            fan_in = weight.numel() / units
            if "transpose" in name:  # Each output sees only a part of the kernel.
                fan_in *= min(1, values[0].numel() / values[0].shape[dim] * units / result.numel())
            weights = Weights(weight, fan_in, [each for each in parameters if each.ndim == 1])
            self.layers.append(weights)
        return Origin(dim or -result.ndim, units, weights, is_direct=True)

    def _joined(self, name: str, sources: list[Origin]) -> Origin:
        if name in _PRODUCTS:
            for each in sources:
                if each.roles is not None:
                    each.roles.add(Role.GATE)
        elif self.layers and any(each.weights is self.layers[-1] for each in sources):
            self.layers[-1].ends_branch = True
        known = next((each for each in sources if each.dim), sources[0])
        return Origin(known.dim, known.units)


def _after_norm(dim: int, sources: list[Origin], kwargs: dict[str, Any], result: Tensor) -> Origin:
    weights = sources[0].weights if sources else None
    if weights is not None:
        for name, found in (("weight", weights.scales), ("bias", weights.biases)):
            found += [kwargs[name]] if isinstance(kwargs.get(name), Parameter) else []
    # A LayerNorm may span whole images.
    dim = (sources[0].dim or dim) if sources and dim == -1 else dim
    return Origin(dim, result.shape[dim], weights, is_normalised=True, is_direct=True)


def _propagated(origin: Origin, name: str, result: Tensor) -> Origin:
    """The origin of a call's result, given that of its input."""
    dim = origin.dim
    if dim is None or name in _REORDERING or not -result.ndim <= dim < result.ndim:
        return origin._replace(dim=None, is_direct=False)
    if name in ("chunk", "split"):
        return origin._replace(units=result.shape[dim])
    if result.shape[dim] != origin.units:
        return origin._replace(dim=None, is_direct=False)
    is_scaled = name in _SUMS or name in _PRODUCTS or name in ("view", "to")
    return origin if is_scaled else origin._replace(is_direct=False)
