"""Updating the config of a transformers model after a swap, so that saving keeps the swap.

If the config cannot name the new activations, it lists the swaps and is locked: transformers' own
`from_pretrained` then fails with a message that points to nonlin's.
"""

import copy
import functools
import gc
import sys
from typing import Any

from torch import nn

from nonlin.models.swap_data import encode
from nonlin.models.swap_naming import rename_activations
from nonlin.models.swap_places import swapped_places
from nonlin.workloads.hub import config_tree

# A config field: for each model class that shares the config, its swaps as [path, description].
RECORD = "nonlin_swaps"
# A config field: for each such class, the lengths of its ModuleLists, which the paths index into.
LENGTHS = "nonlin_lengths"

_NOTICE = "nonlin_notice"
_MESSAGE = (
    "this model's activations were changed by nonlin.swap. "
    "Load it with nonlin.from_pretrained(model_class, folder)"
)
_WEIGHTS_FILE = "transformers_weights"


def pretrained_models(module: nn.Module) -> list[Any]:
    from transformers import PreTrainedModel

    return [each for each in module.modules() if isinstance(each, PreTrainedModel)]


def owners_of(changed: set[nn.Module]) -> list[Any]:
    """The outermost transformers models that contain any of these modules.

    `swap` may have been given a single layer, and a module does not know its parents. So this
    searches all objects that the garbage collector tracks.
    """
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if base is None:
        return []
    models = [each for each in gc.get_objects() if issubclass(type(each), base)]
    # A constructor that failed may have left one without its attributes.
    whole = [each for each in models if {"_modules", "config"} <= vars(each).keys()]
    owners = [each for each in whole if not changed.isdisjoint(each.modules())]
    inner = {part for each in owners for part in pretrained_models(each)[1:]}
    return [each for each in owners if each not in inner]


def update_config(model: Any) -> None:
    """Name the activations in the config, or else record the swaps there and lock it."""
    _unshare_configs(model)
    parts = pretrained_models(model)
    tree = list(config_tree(model.config))
    for config in (*tree, *(part.config for part in parts)):
        unlock(config)
        vars(config).pop(RECORD, None)
        vars(config).pop(LENGTHS, None)
    if rename_activations(model, list(swapped_places(model))):
        # Only submodels with their own copy of the config still need a record, to be saved alone.
        parts = [part for part in parts if not any(part.config is each for each in tree)]
        tree = []
    for part in parts:
        swaps = [[place.path, encode(place.new)] for place in swapped_places(part)]
        record = vars(part.config).setdefault(RECORD, {})
        name = type(part).__name__
        # If two submodels of one class differ, loading cannot tell which of them was saved.
        record[name] = swaps if record.get(name, swaps) == swaps else None
        vars(part.config).setdefault(LENGTHS, {})[name] = lengths_of(part)
    for config in (*tree, *(part.config for part in parts)):
        _lock(config)


def lengths_of(model: nn.Module) -> dict[str, int]:
    modules = model.named_modules()
    return {
        path.replace("_orig_mod.", ""): len(m)
        for path, m in modules
        if isinstance(m, nn.ModuleList)
    }


def clear_source_name(model: Any) -> None:
    """Clear the model's name, which an adapter would save: that checkpoint has no swap."""
    model.name_or_path = ""
    for adapter in getattr(model, "peft_config", {}).values():
        adapter.base_model_name_or_path = None


def _unshare_configs(model: nn.Module) -> None:
    """Give the model its own configs, since another model may share the present ones."""
    from transformers import PreTrainedConfig

    copies: dict[int, Any] = {}
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, PreTrainedConfig):
                vars(module)[name] = copy.deepcopy(value, copies)


def _lock(config: Any) -> None:
    """Make transformers' `from_pretrained` fail, by giving it our message as the weights file name.

    Saving drops that field, but keeps an alias for it. The config itself still loads, which
    tokenizers need, and no argument of `from_pretrained` avoids the failure.
    """
    aliases = config.attribute_map | {_WEIGHTS_FILE: _NOTICE}
    vars(config).update({"attribute_map": aliases, _NOTICE: _MESSAGE})
    _watch_for_parents()


@functools.cache
def _watch_for_parents() -> None:
    """Also lock any model that is given a locked submodel: loading reads only the outer config."""
    from transformers import PreTrainedConfig, PreTrainedModel

    def lock_parent(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if not isinstance(parent, PreTrainedModel) or child is None:
            return
        configs = (vars(each).get("config") for each in child.modules())
        if any(isinstance(each, PreTrainedConfig) and is_locked(each) for each in configs):
            _lock(parent.config)

    nn.modules.module.register_module_module_registration_hook(lock_parent)


def is_locked(config: Any) -> bool:
    return _NOTICE in vars(config)


def unlock(config: Any) -> None:
    if vars(config).pop(_NOTICE, None) is not None:
        aliases = dict(vars(config).pop("attribute_map", {}))
        aliases.pop(_WEIGHTS_FILE, None)
        if aliases != config.attribute_map:
            vars(config)["attribute_map"] = aliases
