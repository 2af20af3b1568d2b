"""`from_pretrained`: loading a transformers model with the swaps that it was saved with."""

import copy
import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from nonlin.activations.activation import Activation
from nonlin.extras import require
from nonlin.models.redirection import Redirection
from nonlin.models.swap_data import Custom, decode
from nonlin.models.swap_places import Place, disable_fast_paths
from nonlin.models.swap_saving import (
    LENGTHS,
    RECORD,
    is_locked,
    lengths_of,
    pretrained_models,
    unlock,
    update_config,
)
from nonlin.workloads.hub import (
    SAFE_DEFAULTS,
    check_fetches_no_kernel,
    config_tree,
    load_safely,
    saved_class,
    without_hub_kernels,
)

_HUB_OPTIONS = "cache_dir force_download local_files_only proxies revision subfolder token"


def from_pretrained(
    model_class: Any,
    source: str | os.PathLike[str],
    *,
    custom: Iterable[Custom] = (),
    **kwargs: Any,
) -> Any:
    """Load a transformers model with the swaps that it was saved with.

    A model without swaps loads as usual. Only data is read: no pickles, and no remote code.

    Args:
        model_class: Such as `AutoModelForCausalLM` or `BertModel`.
        source: A folder that `save_pretrained` wrote, or a name on the hub.
        custom: The modules and activations given to `swap` that could not be saved as data.
        **kwargs: Passed to the class's own `from_pretrained`, such as `dtype`.
    """
    if isinstance(model_class, nn.Module) or not hasattr(model_class, "from_pretrained"):
        raise TypeError(
            f"from_pretrained takes a transformers class first, but got {model_class!r:.60}. "
            "Call nonlin.from_pretrained(AutoModel, folder)."
        )
    supplied: list[Any] = [custom] if isinstance(custom, nn.Module | Activation) else list(custom)
    kwargs = SAFE_DEFAULTS | kwargs
    config, options = _read_config(model_class, source, kwargs)
    if not kwargs["use_kernels"]:
        check_fetches_no_kernel(config)
    for name in without_hub_kernels(config):
        setattr(config, f"_{name}", kwargs.setdefault(name, None))
    if not any(is_locked(each) for each in config_tree(config)):
        return load_safely(model_class, source, **kwargs)
    for each in config_tree(config):
        unlock(each)
    # An auto class: find the model class and config that it picks.
    if nn.Module not in model_class.__mro__:
        with torch.device("meta"):
            picked = model_class.from_config(copy.deepcopy(config), trust_remote_code=False)
        model_class = type(picked)
        config = next(each for each in config_tree(config) if type(each) is type(picked.config))
    model, info = _load(model_class, source, config, supplied, options)
    update_config(model)
    return (model, info) if kwargs.get("output_loading_info") else model


def _read_config(model_class: Any, source: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """The config, with the overrides in `kwargs` applied, and the remaining arguments."""
    require("transformers")
    import transformers

    rest = dict(kwargs)
    given = rest.pop("config", None)
    if isinstance(given, transformers.PreTrainedConfig):
        return copy.deepcopy(given), rest
    hub = {name: rest[name] for name in _HUB_OPTIONS.split() if name in rest}
    kept = {name: rest.pop(name) for name in ("dtype", "quantization_config") if name in rest}
    reader = getattr(model_class, "config_class", None)
    if reader is not None:
        del rest["trust_remote_code"]
    config, unused = (reader or transformers.AutoConfig).from_pretrained(
        given or source, return_unused_kwargs=True, **rest
    )
    return config, {name: value for name, value in unused.items() if name in rest} | hub | kept


def _load(
    model_class: Any, source: Any, config: Any, custom: list[Custom], options: dict[str, Any]
) -> tuple[Any, Any]:
    """Apply the swaps before the weights are read, so that their parameters are loaded too."""
    places: list[Place] = []
    unsaved: list[tuple[nn.Module, str, torch.Tensor]] = []

    def build(cls: type, /, *args: Any, **kwargs: Any) -> nn.Module:
        model = model_class(*args, **kwargs)
        _require_same_layers(model)
        with torch.device("cpu"):
            places.extend(Place(path, decode(data, custom)) for path, data in _recorded(model))
        for place in places:
            place.apply(model)
            if isinstance(place.new, nn.Module):
                unsaved.extend(_non_persistent_buffers(place.new.to(torch.get_default_dtype())))
        disable_fast_paths(model, [p.path for p in places if not isinstance(p.new, Redirection)])
        return model

    members = {"__new__": build, "__module__": model_class.__module__}
    builder: Any = type(model_class.__name__, (model_class,), members)
    options = options | {"config": config, "output_loading_info": True}
    model, info = load_safely(builder, source, **options)
    for module, name, value in unsaved:  # transformers has left them uninitialised.
        setattr(module, name, value.to(getattr(module, name).device))
    inside = tuple(f"{place.path}." for place in places if isinstance(place.new, nn.Module))
    if lost := sorted(key for key in info["missing_keys"] if key.startswith(inside)):
        raise ValueError(f"The checkpoint lacks {lost[0]}, which a swapped activation needs.")
    return model, info


def _require_same_layers(model: nn.Module) -> None:
    for part in pretrained_models(model):
        saved = vars(part.config).get(LENGTHS, {}).get(type(part).__name__, {})
        for path, length in lengths_of(part).items():
            if saved.get(path, length) != length:
                raise ValueError(
                    f"{path} had {saved[path]} layers when it was swapped and has {length} now, so "
                    "the swaps cannot be placed. Add or remove layers before you swap."
                )


def _non_persistent_buffers(module: nn.Module) -> Iterator[tuple[nn.Module, str, torch.Tensor]]:
    for each in module.modules():
        persistent = each.state_dict()
        for name, value in each.named_buffers(recurse=False):
            if name not in persistent:
                yield each, name, value


def _recorded(model: Any) -> list[tuple[str, dict[str, Any]]]:
    """The saved swaps that apply to this model, whose class may differ from the saved one."""
    record = vars(model.config).get(RECORD, {})
    if (swaps := record.get(type(model).__name__)) is not None:
        return _present(model, swaps, is_strict=True)
    # The model has another head. The parts that it shares have the same paths or classes.
    found = _present(model, record.get(saved_class(model.config)) or [], False)
    paths = {module: path for path, module in model.named_modules()}
    covered: set[nn.Module] = set()
    for part in pretrained_models(model)[1:]:
        swaps = vars(part.config).get(RECORD, {}).get(type(part).__name__)
        if swaps is not None and part not in covered:
            covered.update(part.modules())
            known = {path for path, _ in found}
            inner = [(f"{paths[part]}.{p}".rstrip("."), d) for p, d in _present(part, swaps, True)]
            found += [(path, data) for path, data in inner if path not in known]
    if not found and not covered:
        raise ValueError(
            f"The saved swaps cannot be placed in a {type(model).__name__}. "
            "Load the model as the class that it was saved from."
        )
    return found


def _present(model: nn.Module, swaps: list[Any], is_strict: bool) -> list[Any]:
    """The swaps whose paths exist in the model. An omitted part, such as a pooler, is None."""
    present = []
    for path, data in swaps:
        held: Any = model
        for name in path.split(".") if path else ():
            if is_strict and held is not None and not hasattr(held, name):
                raise ValueError(f"A swap was saved at {path}, which {type(model).__name__} lacks.")
            held = getattr(held, name, None)
        if callable(held):
            present.append((path, data))
    return present
