"""Loading transformers models and PEFT adapters: from safetensors only, and with no remote code."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

from nonlin.extras import require
from nonlin.loading.heads import HEADS, head_of
from nonlin.models import from_pretrained
from nonlin.workloads.hub import quiet_transformers, saved_class

_ADAPTER_CONFIG, _ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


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


def _load_weights(
    source: str, config: Any, class_name: str, dtype: torch.dtype
) -> tuple[nn.Module, list[str]]:
    """The model, and the names of the weights that the checkpoint did not have."""
    with quiet_transformers() as transformers:
        model, info = from_pretrained(
            getattr(transformers, class_name),
            source,
            config=config,
            dtype=dtype,
            output_loading_info=True,
        )
    return model, sorted(info["missing_keys"])


def _load_adapter(folder: Path, dtype: torch.dtype) -> tuple[Any, list[str]]:
    require("peft")
    import peft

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
    from safetensors import safe_open

    with safe_open(folder / _ADAPTER_WEIGHTS, "pt") as file:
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
