"""Loading transformers models and PEFT adapters: from safetensors only, and with no remote code."""

import contextlib
import importlib
import importlib.util
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from nonlin.workloads.heads import HEADS, head_of

_ADAPTER_CONFIG, _ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_NO_CONVERSION = "DISABLE_SAFETENSORS_CONVERSION"
SAFE_DEFAULTS = {"use_safetensors": True, "trust_remote_code": False, "use_kernels": False}
# With any other value of these fields, transformers may fetch a kernel's code from the hub.
_BUILT_IN = {
    "attn_implementation": (None, "eager", "sdpa", "flex_attention"),
    "experts_implementation": (None, "eager", "grouped_mm", "batched_mm"),
}


def config_tree(config: Any) -> Iterator[Any]:
    """A config and all configs nested in it."""
    from transformers import PreTrainedConfig

    yield config
    for value in vars(config).values():
        if isinstance(value, PreTrainedConfig):
            yield from config_tree(value)


def without_hub_kernels(config: Any) -> dict[str, None]:
    """The arguments of `from_pretrained` that override a config's choice of a hub kernel."""
    return {
        name: None
        for name, allowed in _BUILT_IN.items()
        if any(getattr(each, f"_{name}", None) not in allowed for each in config_tree(config))
    }


def load_unconverted(model_class: Any, source: Any, **kwargs: Any) -> Any:
    """Call `from_pretrained` with automatic conversion turned off.

    For a repository without safetensors, transformers would ask a service to convert it, and load a
    revision that its owner has not merged.
    """
    previous = os.environ.get(_NO_CONVERSION)
    os.environ[_NO_CONVERSION] = "1"
    try:
        return model_class.from_pretrained(source, **kwargs)
    finally:
        os.environ.pop(_NO_CONVERSION, None)
        os.environ.update({} if previous is None else {_NO_CONVERSION: previous})


_from_pretrained: Callable[..., Any] = load_unconverted


def load_with(loader: Callable[..., Any]) -> None:
    """Set the loader. `nonlin.models`, a later layer, sets one that also restores swaps."""
    global _from_pretrained
    _from_pretrained = loader


def require(package: str) -> Any:
    if importlib.util.find_spec(package) is None:
        raise ValueError(f'it needs {package}. In a clone: pip install ".[{package}]"')
    return importlib.import_module(package)


def load_pretrained(source: str, dtype: torch.dtype, head: bool) -> tuple[nn.Module, list[str]]:
    """The model, with the head that its config names if `head`, and notes on missing parts."""
    path = Path(source).expanduser()
    if (path / _ADAPTER_CONFIG).is_file() and not (path / _ADAPTER_WEIGHTS).is_file():
        raise ValueError(f"the adapter has no {_ADAPTER_WEIGHTS}, and pickles are not read")
    if (path / _ADAPTER_CONFIG).is_file() and not (path / "config.json").is_file():
        model, missing = _load_adapter(path, dtype)
        return model if head else model.get_base_model().base_model, _untrained(missing)
    source, config = _read_config(source)
    saved = saved_class(config)
    has_head = head and head_of(saved, config) is not None
    model, missing = _load_weights(source, config, saved if has_head else "AutoModel", dtype)
    notes = _untrained(missing)
    if head and saved not in ("", type(model).__name__):
        notes.append(f"The head of {saved} is left out. To include it, use a factory.")
    return model, notes


def _read_config(source: str) -> tuple[str, Any]:
    path = Path(source).expanduser()
    if path.is_file():
        raise ValueError("it is a file: give the model's folder, or file.py:function")
    if path.is_dir() and not (path / "config.json").is_file():
        raise ValueError("the folder has no config.json, which save_pretrained would have written")
    if not path.is_dir() and (path.is_absolute() or source.startswith(".")):
        raise ValueError("there is no such folder")
    source = str(path) if path.is_dir() else source
    with quiet_transformers() as transformers:
        return source, transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)


def saved_class(config: Any) -> str:
    return (config.architectures or [""])[0]


def _load_weights(
    source: str, config: Any, class_name: str, dtype: torch.dtype
) -> tuple[nn.Module, list[str]]:
    """The model, and the names of the weights that the checkpoint did not have."""
    with quiet_transformers() as transformers:
        model, info = _from_pretrained(
            getattr(transformers, class_name),
            source,
            config=config,
            dtype=dtype,
            output_loading_info=True,
            **SAFE_DEFAULTS | without_hub_kernels(config),
        )
    return model, sorted(info["missing_keys"])


def _load_adapter(folder: Path, dtype: torch.dtype) -> tuple[Any, list[str]]:
    peft = require("peft")
    settings = json.loads((folder / _ADAPTER_CONFIG).read_text(encoding="utf-8"))
    if settings.get("peft_type") == "XLORA":
        raise ValueError("an X-LoRA adapter loads others, which may be pickles: use a factory")
    if not (base := settings.get("base_model_name_or_path")):
        raise ValueError(f"{_ADAPTER_CONFIG} does not name a base model")
    try:
        source, config = _read_config(base)
    except (ValueError, OSError) as error:
        raise ValueError(f"its base model, {base}: {error}") from error

    shapes = _adapter_shapes(folder)
    # A classifier that was added for the fine-tune is described only by its saved weights.
    for name in ("score", "classifier", "classifier.out_proj"):
        if f"{name}.weight" in shapes:
            config.num_labels = shapes[f"{name}.weight"][0]
    model, missing = _load_weights(source, config, _adapted_class(settings, config), dtype)
    adapted = peft.PeftModel.from_pretrained(
        model, str(folder), is_trainable=True, torch_device="cpu"
    )
    return adapted, [name for name in missing if name not in shapes]


def _adapter_shapes(folder: Path) -> dict[str, list[int]]:
    with require("safetensors").safe_open(folder / _ADAPTER_WEIGHTS, "pt") as file:
        names = file.keys()
        return {n.removeprefix("base_model.model."): file.get_slice(n).get_shape() for n in names}


def _adapted_class(settings: dict[str, Any], config: Any) -> str:
    """The class that the adapter was trained with, which may differ from its base model's."""
    task = settings.get("task_type")
    for head in HEADS:
        if task and task == head.peft_task and head.class_names(config):
            return head.class_names(config)[0]
    recorded = (settings.get("auto_mapping") or {}).get("base_model_class")
    name = recorded or saved_class(config)
    return name if task != "FEATURE_EXTRACTION" and head_of(name, config) else "AutoModel"


def _untrained(missing: list[str]) -> list[str]:
    if not missing:
        return []
    names = ", ".join(missing[:3]) + f" and {len(missing) - 3} more" * (len(missing) > 3)
    return [f"Untrained, since the checkpoint lacks them: {names}."]


@contextlib.contextmanager
def quiet_transformers() -> Iterator[Any]:
    """Silence transformers: it warns of heads that we drop on purpose, or of what we report."""
    transformers = require("transformers")
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield transformers
    finally:
        transformers.logging.set_verbosity(verbosity)
