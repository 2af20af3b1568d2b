"""The output heads of transformers models, and labels that make each one compute its loss."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_IGNORE_INDEX = -100
_MASKED_SHARE = 0.15

type Arguments = dict[str, Any]


@dataclass(frozen=True)
class Head:
    """A kind of head. `mapping` names transformers' table of the classes that have it."""

    description: str
    mapping: str
    labels: Callable[[Any, Arguments], Tensor]
    peft_task: str | None = None

    def class_names(self, config: Any) -> tuple[str, ...]:
        from transformers.models.auto import modeling_auto

        table = getattr(modeling_auto, f"MODEL_FOR_{self.mapping}_MAPPING_NAMES")
        names = table.get(config.model_type, ())
        return (names,) if isinstance(names, str) else tuple(names)


def _same_tokens(config: Any, inputs: Arguments) -> Tensor:
    return inputs["input_ids"].clone()


def _masked_tokens(config: Any, inputs: Arguments) -> Tensor:
    """Each sample gets the same number of labels, so that memory grows evenly with the batch."""
    tokens = inputs["input_ids"]
    count = max(round(_MASKED_SHARE * tokens.shape[1]), 1)
    return tokens.scatter(1, torch.rand(tokens.shape).argsort()[:, count:], _IGNORE_INDEX)


def _target_tokens(config: Any, inputs: Arguments) -> Tensor:
    return inputs["decoder_input_ids" if "decoder_input_ids" in inputs else "input_ids"].roll(-1, 1)


def _token_classes(config: Any, inputs: Arguments) -> Tensor:
    return torch.randint(config.num_labels, inputs["input_ids"].shape)


def _classes(config: Any, inputs: Arguments) -> Tensor:
    batch = next(len(each) for each in inputs.values() if isinstance(each, Tensor))
    problem = getattr(config, "problem_type", None)
    if config.num_labels == 1 or problem in ("regression", "multi_label_classification"):
        return torch.rand(batch, config.num_labels).round()
    return torch.randint(config.num_labels, (batch,))


# The first match is used, because BART's class is also listed as a masked language model.
HEADS = (
    Head("sequence-to-sequence", "SEQ_TO_SEQ_CAUSAL_LM", _target_tokens, "SEQ_2_SEQ_LM"),
    Head("speech-to-text", "SPEECH_SEQ_2_SEQ", _target_tokens),
    Head("causal language-model", "CAUSAL_LM", _same_tokens, "CAUSAL_LM"),
    Head("masked language-model", "MASKED_LM", _masked_tokens),
    Head("sequence-classification", "SEQUENCE_CLASSIFICATION", _classes, "SEQ_CLS"),
    Head("token-classification", "TOKEN_CLASSIFICATION", _token_classes, "TOKEN_CLS"),
    Head("image-classification", "IMAGE_CLASSIFICATION", _classes),
    Head("audio-classification", "AUDIO_CLASSIFICATION", _classes),
    Head("video-classification", "VIDEO_CLASSIFICATION", _classes),
)


def head_of(class_name: str, config: Any) -> Head | None:
    return next((head for head in HEADS if class_name in head.class_names(config)), None)
