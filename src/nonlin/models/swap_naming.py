"""Finding the names under which a transformers config builds a swapped model."""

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
from nonlin.models.source import words_in_forward
from nonlin.models.swap_data import formula_of, settings_of
from nonlin.models.swap_places import Place
from nonlin.ops import pointwise
from nonlin.workloads.pretrained import config_tree, quiet_transformers

# Where transformers has several names for one function, its fastest come first.
_PREFERRED = ("gelu", "gelu_pytorch_tanh", "silu")
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def rename_activations(model: Any, places: list[Place]) -> bool:
    """Change the config, if some names make the model's class build it as it is now."""
    if any(isinstance(place.new, Redirection) for place in places):
        return False
    names = None
    # A constructor is someone else's code, and may need more than a config.
    with quiet_transformers(), torch.random.fork_rng(devices=[]), suppress(Exception):
        names = _search(model, places)
    configs = list(config_tree(model.config))
    for (index, field), name in (names or {}).items():
        setattr(configs[index], field, name)
    return names is not None


def _search(model: Any, places: list[Place]) -> dict[tuple[int, str], str] | None:
    from transformers.activations import ACT2FN

    wanted = _build(model, {})
    built = _outline(wanted)
    for place in places:
        place.apply(wanted)
    target = _outline(wanted)
    errors = _differences(built, target)
    missing = [target[path] for path in errors if path in target]
    candidates = sorted(ACT2FN, key=lambda name: name not in _PREFERRED)
    candidates = [name for name in candidates if _outline(ACT2FN[name])[""] in missing]
    # A field that a forward reads would change the model that is running.
    read = {word for each in wanted.modules() for word in words_in_forward(original_class(each))}
    fields = [
        (index, field)
        for index, config in enumerate(config_tree(model.config))
        for field, value in vars(config).items()
        if isinstance(value, str) and value in ACT2FN and field not in read
    ]
    names: dict[tuple[int, str], str] = {}
    for field in fields:
        for name in candidates if errors else ():
            with suppress(Exception):  # The config or the model refuses that name.
                left = _differences(_outline(_build(model, names | {field: name})), target)
                if left < errors:
                    names[field], errors = name, left
                    break
    return None if errors else names


def _build(model: Any, names: dict[tuple[int, str], str]) -> nn.Module:
    """On the meta device, from the config as it would be read back: some rewrite their fields."""
    config = copy.deepcopy(model.config)
    configs = list(config_tree(config))
    for (index, field), name in names.items():
        setattr(configs[index], field, name)
    config = type(config).from_dict(json.loads(json.dumps(config.to_diff_dict())))
    with torch.device("meta"):
        return original_class(model)(config)


def _outline(model: nn.Module) -> dict[str, Any]:
    """What each part computes: an activation's name, or else its class and settings."""
    outline: dict[str, Any] = {}
    traced: dict[str, Any] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        settings = settings_of(module) | {"class": type(module)}
        outline[path] = settings
        if not module._modules:
            # A thousand experts have one activation, so each kind is traced once.
            own = [(k, id(v)) for k, v in vars(module).items() if k not in _OF_EVERY_MODULE]
            kind = repr((settings, own, id(type(module))))
            if kind not in traced:
                formula = formula_of(module)
                traced[kind] = settings if formula is None else _name(formula)
            outline[path] = traced[kind]
        for name, value in vars(module).items() if outline[path] == settings else ():
            if isinstance(value, Activation):
                outline[f"{path}.{name}"] = _name(value.usual_formula or value.formula)
            elif callable(value) and not name.startswith("_"):
                outline[f"{path}.{name}"] = getattr(value, "__qualname__", type(value))
    return outline


def _name(formula: Formula) -> str:
    """A catalogue name only if the gradient agrees too, which a straight-through one's does not."""
    name = name_of(formula)
    usual = None if name == formula.text or formula.parameters else get(name).usual_formula
    if usual is None:
        return formula.text
    x = torch.linspace(-12, 12, 4096, dtype=torch.float64, device="cpu")  # None is at a kink.
    pairs = [(formula, usual), (formula.slope(), usual.slope())]
    agree = all(torch.allclose(pointwise(a, x), pointwise(b, x), 1e-7, 1e-8) for a, b in pairs)
    return name if agree else formula.text


def _differences(one: dict[str, Any], other: dict[str, Any]) -> set[str]:
    return {path for path in one.keys() | other.keys() if one.get(path) != other.get(path)}
