"""Mixtures of experts and convolutional networks, with random weights."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from nonlin.bench.models import NO_SLOWER, Subject, model_cases, model_targets
from nonlin.bench.suite import HELD, TRAINING, Suite
from nonlin.workloads.inputs import Sizes

_DECODER = {"hidden_size": 512, "num_hidden_layers": 2, "vocab_size": 1000, "use_cache": False}
_DECODER |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64}
# The experts, those for each token, and their width. With as many as the published models have,
# a looped step in eager takes half a minute.
_EXPERTS = {"mixtral": (8, 2, 1792), "qwen3_moe": (32, 8, 192), "gpt_oss": (16, 4, 512)}
_IMAGES = 16
# A subject names the function that builds it.
FACTORIES = SimpleNamespace()


def _experts(kind: str, implementation: str) -> nn.Module:
    from transformers import AutoConfig, AutoModel

    count, chosen, width = _EXPERTS[kind]
    sizes = {"num_local_experts": count, "num_experts_per_tok": chosen}
    sizes |= dict.fromkeys(("intermediate_size", "moe_intermediate_size"), width)
    config = AutoConfig.for_model(kind, **_DECODER, **sizes)
    return AutoModel.from_config(config, experts_implementation=implementation)


def _from_timm(name: str) -> Any:
    import timm

    return timm.create_model(name), torch.randn(_IMAGES, 3, 224, 224)


def _unet() -> Any:
    """The U-Net of Ho et al. (2020) for CIFAR-10."""
    from diffusers import UNet2DModel

    attends = ["", "Attn", "", ""]
    model = UNet2DModel(
        block_out_channels=(128, 256, 256, 256),
        down_block_types=tuple(f"{each}DownBlock2D" for each in attends),
        up_block_types=tuple(f"{each}UpBlock2D" for each in reversed(attends)),
    )
    return model, (torch.randn(_IMAGES, 3, 32, 32), torch.arange(_IMAGES))


def _source(name: str, factory: Callable[[], Any]) -> str:
    setattr(FACTORIES, name, factory)
    return f"{__name__}:FACTORIES.{name}"


def _expert_subject(kind: str, implementation: str) -> Subject:
    name = f"{kind}, {'looped' if implementation == 'eager' else 'grouped'}"
    source = _source(f"{kind}_{implementation}", functools.partial(_experts, kind, implementation))
    return Subject(name, source, Sizes(4, 256), ((HELD, 0.6), (TRAINING, 1.0)))


def _convolutional(name: str, held: float) -> Subject:
    factory = _unet if name == "unet" else functools.partial(_from_timm, name)
    goals, package = (
        ((HELD, held), (TRAINING, NO_SLOWER)),
        "diffusers" if name == "unet" else "timm",
    )
    return Subject(name, _source(name, factory), Sizes(), goals, package)


def _suite(name: str, description: str, subjects: list[Subject]) -> Suite:
    cases = functools.partial(model_cases, subjects=subjects)
    return Suite(name, description, cases, model_targets(subjects))


EXPERTS = _suite(
    "experts",
    "two layers of width 512 with a mixture of experts, on 4 × 256 tokens",
    [_expert_subject(kind, way) for kind in _EXPERTS for way in ("eager", "grouped_mm")],
)
_HELD = {"resnet50": 0.7, "mobilenetv3_large_100": 0.5, "efficientnet_b0": 0.5, "unet": 0.5}
CONVOLUTIONS = _suite(
    "convolutions",
    f"convolutional networks on {_IMAGES} images",
    [_convolutional(name, held) for name, held in _HELD.items()],
)
