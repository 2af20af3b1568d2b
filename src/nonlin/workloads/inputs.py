"""Random inputs that suit a model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from nonlin.activations.signature import signature_of
from nonlin.internals import tree_leaves, tree_map_only

_SAMPLES_IN_A_SECOND = 16_000


@dataclass(frozen=True)
class Sizes:
    """How large the inputs are. `shape` is that of a whole floating-point input, batch included."""

    batch: int = 4
    tokens: int = 128
    shape: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if min(self.batch, self.tokens, *(self.shape or ())) < 1:
            raise ValueError("the batch, the tokens and each length of a shape must be at least 1")


@dataclass(frozen=True)
class Inputs:
    """The arguments of one call of a model."""

    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, given: object) -> "Inputs":
        """From a mapping of keyword arguments, a tuple of positional ones, or a single argument."""
        if isinstance(given, Inputs):
            return given
        if isinstance(given, Mapping):
            return cls(kwargs=dict(given))
        return cls(tuple(given) if isinstance(given, tuple | list) else (given,))

    def map(self, function: Callable[[Tensor], Tensor]) -> "Inputs":
        """The same inputs, with `function` applied to each floating-point tensor."""

        def apply(tensor: Tensor) -> Tensor:
            return function(tensor) if tensor.is_floating_point() else tensor

        return self._map_all(apply)

    def to(self, device: str, dtype: torch.dtype) -> "Inputs":
        """On the device, with the floating-point tensors in `dtype`."""
        return self.map(lambda tensor: tensor.to(dtype))._map_all(lambda tensor: tensor.to(device))

    @property
    def batch(self) -> int:
        """The first dimension of the first tensor."""
        lengths = [len(tensor) for tensor in self.tensors() if tensor.ndim]
        if not lengths or not lengths[0]:
            raise ValueError("its inputs have no batch dimension")
        return lengths[0]

    def with_batch(self, count: int) -> "Inputs":
        """The inputs with their samples truncated or repeated to make `count`."""
        batch = self.batch

        def resize(tensor: Tensor) -> Tensor:
            if tensor.shape[:1] != (batch,):
                return tensor
            resized = tensor.detach()[torch.arange(count) % batch]
            return resized.requires_grad_(tensor.requires_grad)

        return self._map_all(resize)

    def _map_all(self, function: Callable[[Tensor], Tensor]) -> "Inputs":
        return Inputs(*tree_map_only(Tensor, function, (self.args, self.kwargs)))

    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Tensor)]

    def describe(self) -> str:
        """The shapes of all tensors except the labels."""
        data = Inputs(self.args, self.kwargs | {"labels": None})
        return ", ".join(" × ".join(map(str, tensor.shape)) for tensor in data.tensors())


def parse_shape(text: str) -> tuple[int, ...]:
    """Read "8,3,224,224" or "8x3x224x224"."""
    try:
        return tuple(int(length) for length in text.lower().replace("x", ",").split(","))
    except ValueError:
        raise ValueError(f"a shape looks like 8,3,224,224, but got {text!r}") from None


def transformers_model(model: Any) -> Any:
    """The model if it is from transformers, the one inside if PEFT wrapped it, or else None."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    return inner if hasattr(inner, "config") and hasattr(inner, "main_input_name") else None


def make_inputs(model: nn.Module, sizes: Sizes) -> Inputs:
    """Inputs that follow a transformers model's configuration, or else the model's first layer."""
    if (inner := transformers_model(model)) is not None:
        return Inputs(kwargs=_configured_inputs(inner, sizes))
    if sizes.shape:
        return Inputs((torch.randn(sizes.shape),))
    return Inputs((_first_layer_input(model, sizes),))


def _first_layer_input(model: nn.Module, sizes: Sizes) -> Tensor:
    for layer in model.modules():
        match layer:
            case nn.Embedding():
                return torch.randint(layer.num_embeddings, (sizes.batch, sizes.tokens))
            case nn.MultiheadAttention():
                return torch.randn(sizes.batch, sizes.tokens, layer.embed_dim)
            case nn.Linear():
                return torch.randn(sizes.batch, sizes.tokens, layer.in_features)
            case nn.Conv1d():
                return torch.randn(sizes.batch, layer.in_channels, sizes.tokens)
            case nn.Conv2d():
                return torch.randn(sizes.batch, layer.in_channels, 224, 224)
    raise ValueError(
        f"cannot tell what input {type(model).__name__} takes: give --input-shape, "
        "or use a factory that returns (model, inputs)"
    )


def _configured_inputs(model: Any, sizes: Sizes) -> dict[str, Any]:
    accepted = signature_of(model.forward).parameters
    names = {model.main_input_name}
    if hasattr(model.config, "vision_config") and hasattr(model, "text_model"):
        names |= {"input_ids", "pixel_values"} & accepted.keys()  # Two towers, as in CLIP.
    if getattr(model.config, "is_encoder_decoder", False):
        names |= {"decoder_input_ids"} & accepted.keys()
    inputs: dict[str, Any] = {
        name: _named_input(name, model.config, sizes) for name in sorted(names)
    }
    if "use_cache" in accepted:
        inputs["use_cache"] = False
    return inputs


def _named_input(name: str, config: Any, sizes: Sizes) -> Tensor:
    if name in ("input_ids", "decoder_input_ids"):
        return torch.randint(config.get_text_config().vocab_size, (sizes.batch, sizes.tokens))
    return torch.randn(sizes.shape or (sizes.batch, *_sample_shape(name, config)))


def _sample_shape(name: str, config: Any) -> tuple[int, ...]:
    if name == "pixel_values":
        vision = getattr(config, "vision_config", config)
        size = getattr(vision, "image_size", None) or 224
        sides = (size, size) if isinstance(size, int) else tuple(size)
        frames = (vision.num_frames,) if hasattr(vision, "num_frames") else ()
        return (*frames, getattr(vision, "num_channels", 3), *sides)
    if name == "input_values" and hasattr(config, "num_mel_bins"):
        return (config.max_length, config.num_mel_bins)
    if name == "input_values":
        return (_SAMPLES_IN_A_SECOND,)
    if name == "input_features" and hasattr(config, "num_mel_bins"):
        # The encoder's convolutions halve the number of frames.
        return (config.num_mel_bins, 2 * config.max_source_positions)
    raise ValueError(f"cannot tell the shape of this model's {name}: give --input-shape")
