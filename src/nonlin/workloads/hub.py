"""Calling transformers safely: safetensors only, no remote code and no kernels from the hub."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from nonlin.extras import require

_NO_CONVERSION = "DISABLE_SAFETENSORS_CONVERSION"
SAFE_DEFAULTS: dict[str, Any] = {
    "use_safetensors": True,
    "trust_remote_code": False,
    "use_kernels": False,
}
# With any other value of these fields, transformers may fetch a kernel's code from the hub.
_BUILT_IN = {
    "attn_implementation": (None, "eager", "sdpa", "flex_attention"),
    "experts_implementation": (None, "eager", "grouped_mm", "batched_mm"),
}
# The code of these model types fetches a kernel by itself, if the `kernels` package is installed.
_WITH_HUB_KERNELS = ("mra", "rwkv", "sam3_video", "yoso")


def config_tree(config: Any) -> Iterator[Any]:
    """A config and all configs nested in it."""
    from transformers import PreTrainedConfig

    yield config
    for value in vars(config).values():
        if isinstance(value, PreTrainedConfig):
            yield from config_tree(value)


def without_hub_kernels(config: Any) -> dict[str, Any]:
    """The arguments of `from_pretrained` that override a config's choice of a hub kernel."""
    return {
        name: None
        for name, allowed in _BUILT_IN.items()
        if any(getattr(each, f"_{name}", None) not in allowed for each in config_tree(config))
    }


def check_fetches_no_kernel(config: Any) -> None:
    """Raise for a model that transformers may load with a hub kernel, whatever its arguments."""
    from transformers.utils import is_kernels_available

    for each in config_tree(config) if is_kernels_available() else ():
        is_quantized = getattr(each, "quantization_config", None) is not None
        if is_quantized or each.model_type in _WITH_HUB_KERNELS:
            raise ValueError(
                f"transformers may download and run kernel code for this "
                f"{'quantized' if is_quantized else each.model_type} model. "
                "To allow that, load it with nonlin.from_pretrained(..., use_kernels=True)."
            )


def load_safely(model_class: Any, source: Any, **kwargs: Any) -> Any:
    """Call `from_pretrained` without automatic conversion and, by default, without pickles.

    For a repository without safetensors, transformers would ask a service to convert it, and load a
    revision that its owner has not merged. And `use_safetensors` does not stop a config or a shard
    index from naming a pickle, so the check that precedes `torch.load` is made to fail.
    """
    from unittest.mock import patch

    refusal = ValueError("the checkpoint names a pickle, and only safetensors are read")
    no_pickles = patch("transformers.modeling_utils.check_torch_load_is_safe", side_effect=refusal)
    previous = os.environ.get(_NO_CONVERSION)
    os.environ[_NO_CONVERSION] = "1"
    try:
        with no_pickles if kwargs.get("use_safetensors") else contextlib.nullcontext():
            return model_class.from_pretrained(source, **kwargs)
    finally:
        os.environ.pop(_NO_CONVERSION, None)
        os.environ.update({} if previous is None else {_NO_CONVERSION: previous})


def saved_class(config: Any) -> str:
    return (config.architectures or [""])[0]


@contextlib.contextmanager
def quiet_transformers() -> Iterator[Any]:
    """Silence transformers: it warns of heads that we drop on purpose, or of what we report."""
    require("transformers")
    import transformers

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield transformers
    finally:
        transformers.logging.set_verbosity(verbosity)
