"""Finding activation names for a transformers config, so that it builds the swapped model."""

import copy
import json
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from nonlin.activations.activation import Activation
from nonlin.activations.registry import get
from nonlin.formula import Formula
from nonlin.models.naming import name_of
from nonlin.models.redirection import Redirection, original_class
from nonlin.models.source import names_in_forward
from nonlin.models.swap_data import describe, formula_of
from nonlin.models.swap_places import Place
from nonlin.ops import pointwise
from nonlin.workloads.hub import config_tree, quiet_transformers

# Where transformers has several names for one function, these are the fastest.
_PREFERRED = ("gelu", "gelu_pytorch_tanh", "silu")
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def rename_activations(model: Any, places: list[Place]) -> bool:
    """Set the config's activation names so that it builds this model. False if no names do."""
    if any(isinstance(place.new, Redirection) for place in places):
        return False
    names = None
    # The constructor is arbitrary code, and may need more than a config.
    with quiet_transformers(), torch.random.fork_rng(devices=[]), suppress(Exception):
        names = _search(model, places)
    configs = list(config_tree(model.config))
    for (index, field), name in (names or {}).items():
        setattr(configs[index], field, name)
    return names is not None


def _search(model: Any, places: list[Place]) -> dict[tuple[int, str], str] | None:
    """The name for each (config index, field) that has to change, or None if no choice works."""
    from transformers.activations import ACT2FN

    swapped = _build(model, {})
    built = _describe_modules(swapped)
    for place in places:
        place.apply(swapped)
    target = _describe_modules(swapped)
    errors = _differences(built, target)
    missing = [target[path] for path in errors if path in target]
    candidates = sorted(ACT2FN, key=lambda name: name not in _PREFERRED)
    candidates = [name for name in candidates if _describe_modules(ACT2FN[name])[""] in missing]
    # Changing a field that a forward reads would change the live model.
    read = {word for each in swapped.modules() for word in names_in_forward(original_class(each))}
    fields = [
        (index, field)
        for index, config in enumerate(config_tree(model.config))
        for field, value in vars(config).items()
        if isinstance(value, str) and value in ACT2FN and field not in read
    ]
    names: dict[tuple[int, str], str] = {}
    for field in fields:
        for name in candidates if errors else ():
            with suppress(Exception):  # The config or the model rejects that name.
                left = _differences(_describe_modules(_build(model, names | {field: name})), target)
                if left < errors:
                    names[field], errors = name, left
                    break
    return None if errors else names


def _build(model: Any, names: dict[tuple[int, str], str]) -> nn.Module:
    """Build the model on the meta device. The config goes through JSON, as some rewrite fields."""
    config = copy.deepcopy(model.config)
    configs = list(config_tree(config))
    for (index, field), name in names.items():
        setattr(configs[index], field, name)
    config = type(config).from_dict(json.loads(json.dumps(config.to_diff_dict())))
    with torch.device("meta"):
        return original_class(model)(config)


def _describe_modules(model: nn.Module) -> dict[str, Any]:
    """For each path, an activation's name, or else the module's class and settings."""
    described: dict[str, Any] = {}
    traced: dict[str, Any] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        settings = describe(module) | {"class": type(module)}
        described[path] = settings
        if not module._modules:
            # Many experts may have equal activations, so each distinct one is traced once.
            own = [(k, id(v)) for k, v in vars(module).items() if k not in _OF_EVERY_MODULE]
            kind = repr((settings, own, id(type(module))))
            if kind not in traced:
                formula = formula_of(module)
                traced[kind] = settings if formula is None else _name(formula)
            described[path] = traced[kind]
        for name, value in vars(module).items() if described[path] == settings else ():
            if isinstance(value, Activation):
                described[f"{path}.{name}"] = _name(value.default_formula or value.formula)
            elif callable(value) and not name.startswith("_"):
                described[f"{path}.{name}"] = getattr(value, "__qualname__", type(value))
    return described


def _name(formula: Formula) -> str:
    """The catalogue name if the gradient agrees too, and otherwise the formula's text.

    A straight-through estimator has a catalogue activation's values, but not its gradient.
    """
    name = name_of(formula)
    usual = None if name == formula.text or formula.parameters else get(name).default_formula
    if usual is None:
        return formula.text
    x = torch.linspace(-12, 12, 4096, dtype=torch.float64, device="cpu")  # No point is at a kink.
    pairs = [(formula, usual), (formula.derivative(), usual.derivative())]
    agree = all(torch.allclose(pointwise(a, x), pointwise(b, x), 1e-7, 1e-8) for a, b in pairs)
    return name if agree else formula.text


def _differences(one: dict[str, Any], other: dict[str, Any]) -> set[str]:
    return {path for path in one.keys() | other.keys() if one.get(path) != other.get(path)}
