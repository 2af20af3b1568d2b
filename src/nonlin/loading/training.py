"""A model set up for fine-tuning: with its head and labels, LoRA, checkpointing and a device."""

import re
import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from nonlin.activations.signature import signature_of
from nonlin.extras import require
from nonlin.internals import onednn_supports
from nonlin.loading.heads import head_of
from nonlin.loading.sizing import typical_sizes
from nonlin.loading.workload import Workload, build, loading
from nonlin.workloads.inputs import Inputs, make_inputs, transformers_model

LORA_RANK = 8


@dataclass(frozen=True)
class Recipe:
    """How a model is trained. A size that is None is fitted to the model."""

    batch: int | None = None
    tokens: int | None = None
    shape: tuple[int, ...] | None = None
    dtype: torch.dtype = torch.float32
    head: bool = True
    lora: bool = False
    checkpointing: bool = False
    autocast: bool = False
    device: str = "cpu"

    def __post_init__(self) -> None:
        if self.device == "cpu":
            return
        if (match := re.fullmatch(r"cuda(?::(\d+))?", self.device)) is None:
            raise ValueError(f"a device is cpu, cuda or cuda:N, but got {self.device!r}")
        if int(match[1] or 0) >= (count := torch.cuda.device_count()):
            raise ValueError(f"there is no device {self.device}: torch sees {count} CUDA devices")

    @property
    def has_slow_products(self) -> bool:
        """Whether matrix products are in 16 bits on a CPU where torch has only slow loops."""
        dtype = torch.bfloat16 if self.autocast else self.dtype
        if self.device != "cpu" or dtype.itemsize > 2:
            return False
        return not onednn_supports(dtype)


def load_for_training(source: str | None, recipe: Recipe) -> Workload:
    """Like `load`, but a transformers model keeps its head, and its inputs include labels."""
    with loading(source) as name:
        model, inputs, notes = build(source, recipe.dtype, recipe.head)
        if inputs is None:
            on_gpu = recipe.device != "cpu"
            sizes = typical_sizes(model, recipe.batch, recipe.tokens, recipe.shape, on_gpu)
            inputs = make_inputs(model, sizes)
            if recipe.head and (inner := transformers_model(model)) is not None:
                inputs, about_the_loss = _with_loss(inner, inputs)
                notes = about_the_loss + notes
        elif recipe.batch or recipe.tokens or recipe.shape:
            notes.append("The inputs are the factory's, so the options for their size are unused.")
        if recipe.checkpointing:
            _enable_checkpointing(model)
        if recipe.lora:
            # PEFT's wrapper starts in training mode, whatever mode the model inside is in.
            model = _with_lora(model).train(model.training)
        inputs = inputs.to(recipe.device, recipe.dtype)
        return Workload(name, model.to(recipe.device), inputs, recipe.dtype, notes)


def _with_loss(model: Any, inputs: Inputs) -> tuple[Inputs, list[str]]:
    """The inputs with which the model computes its loss, and a note that names it."""
    if head := head_of(type(model).__name__, model.config):
        extra: dict[str, Any] = {"labels": head.labels(model.config, inputs.kwargs)}
        note = f"The step includes the {head.description} head and its loss, on random labels."
    elif "return_loss" in signature_of(model.forward).parameters:
        extra, note = {"return_loss": True}, "The step includes the contrastive loss."
    else:
        return inputs, []
    return replace(inputs, kwargs=inputs.kwargs | extra), [note]


def _enable_checkpointing(model: nn.Module) -> None:
    if (inner := transformers_model(model)) is None:
        raise ValueError("--checkpointing needs a transformers model: checkpoint in your factory")
    # transformers renamed the method during version 5.
    enable = getattr(inner, "activation_checkpointing_enable", inner.gradient_checkpointing_enable)
    enable({"use_reentrant": False})


def _with_lora(model: nn.Module) -> nn.Module:
    if hasattr(model, "peft_config"):
        raise ValueError("it has an adapter already, so leave out --lora")
    require("peft")
    import peft

    with warnings.catch_warnings():
        # PEFT corrects this setting by itself for GPT-2's transposed weights.
        warnings.filterwarnings("ignore", "fan_in_fan_out")
        return peft.get_peft_model(model, peft.LoraConfig(r=LORA_RANK, target_modules="all-linear"))
