"""Encoding swapped activations as JSON. Decoding never runs or imports code that the JSON names."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from nonlin.activations.activation import Activation
from nonlin.activations.module import ActivationModule, is_plain_module
from nonlin.activations.registry import BuiltIn, get
from nonlin.formula import Formula
from nonlin.models.redirection import Redirection
from nonlin.models.sandbox import traced_formula
from nonlin.nn import XIELU, PReLU, RReLU

type Custom = nn.Module | Activation


def encode(new: Custom | Redirection) -> dict[str, Any]:
    """A description as JSON. Tensors appear as shapes, since the state dict has their values."""
    if isinstance(new, Redirection):
        return {"calls": sorted(new.old), "new": encode(new.new)}
    if isinstance(new, Activation):
        if isinstance(new, BuiltIn):
            return {"function": new.name}
        if not new.options and _reads_back(new.text, new.formula):
            return {"function": new.text}
        return {"custom": new.name, "formula": new.text}
    if is_plain_module(new):
        values = {name: getattr(new, name) for name in new._names}
        shapes = {name: list(v.shape) for name, v in values.items() if isinstance(v, Tensor)}
        if list(new.state_dict()) == sorted(shapes, key=lambda name: name not in new._parameters):
            return {
                "module": encode(new.activation),
                "values": {n: _plain(v) for n, v in values.items() if n not in shapes},
                "shapes": shapes,
                "learn": list(new._parameters),
                "dim": new.dim,
                "inplace": new.inplace,
            }
    if type(new) in (nn.PReLU, PReLU) and isinstance(new, nn.PReLU):
        return {"prelu": new.num_parameters}
    if type(new) in (nn.RReLU, RReLU) and isinstance(new, nn.RReLU):
        return {"rrelu": [new.lower, new.upper, new.inplace]}
    if type(new) is XIELU:
        return {"xielu": True}
    if (formula := formula_of(new)) is not None and _reads_back(formula.text, formula):
        return encode(get(formula.text).module(inplace=bool(getattr(new, "inplace", False))))
    return {
        "custom": type(new).__name__,
        "settings": {path: describe(each) for path, each in new.named_modules()},
    }


def decode(data: dict[str, Any], custom: Sequence[Custom]) -> Any:
    """The inverse of `encode`. Activations that are code are copied from `custom`."""
    match data:
        case {"calls": old, "new": new}:
            return Redirection(frozenset(old), decode(new, custom))
        case {"function": text}:
            return get(text)
        case {"module": activation, "values": values, "shapes": shapes, "learn": learn}:
            tensors: dict[str, Any] = {name: torch.ones(shape) for name, shape in shapes.items()}
            settings = {"learn": learn, "dim": data["dim"], "inplace": data["inplace"]}
            return ActivationModule(decode(activation, custom), **settings, **values, **tensors)
        case {"prelu": channels}:
            return nn.PReLU(channels)
        case {"rrelu": [lower, upper, inplace]}:
            return nn.RReLU(lower, upper, inplace)
        case {"xielu": _}:
            return XIELU()
        case {"custom": name}:
            for each in custom:
                if encode(each) == data:
                    return copy.deepcopy(each)
            raise ValueError(
                f"The model has the activation {name}, which is code and was not saved. Pass "
                "the one that swap was given to nonlin.from_pretrained, in custom=[...]. "
                f"It must match {data}."
            )
    raise ValueError(f"This version of nonlin cannot read the swap {data}.")


def formula_of(module: nn.Module) -> Formula | None:
    """The formula of a module without parameters or buffers, or None."""
    has_state = bool([*module.parameters(), *module.buffers()])
    formula = None if has_state else traced_formula(module)
    return None if formula is None or formula.parameters else formula


def describe(module: nn.Module) -> dict[str, Any]:
    """A module's class, its public numbers and strings, and the shapes of its own tensors."""
    settings: dict[str, Any] = {"class": type(module).__name__}
    for name, value in (vars(module) | module._parameters | module._buffers).items():
        if isinstance(value, Tensor):
            settings[name] = list(value.shape)
        elif not name.startswith("_") and name != "training" and _is_literal(value):
            settings[name] = repr(value)
    return settings


def _is_literal(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_literal, value))
    return isinstance(value, int | float | str)


def _plain(value: Any) -> Any:
    """Convert NumPy's numbers, which JSON cannot hold."""
    return value if value is None or isinstance(value, int | str) else float(value)


def _reads_back(text: str, formula: Formula) -> bool:
    """Whether parsing the text gives the same formula."""
    with suppress(ValueError):
        return get(text).formula.key == formula.key
    return False
