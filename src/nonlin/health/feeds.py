"""Batches for `nonlin diagnose`: from the user's file, or from bundled data."""

import zipfile
from collections.abc import Iterator
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from nonlin.loading.workload import Workload, as_model_error
from nonlin.workloads.inputs import Inputs, Sizes

# No token is longer, so the rest of a large file need not be tokenised.
_CHARACTERS_IN_A_TOKEN = 32
_TARGETS = ("y", "target", "targets", "label", "labels")


def bundled(workload: Workload, sizes: Sizes, count: int) -> tuple[list[Inputs], str]:
    """The best substitute for real data, and a note for the report that describes it."""
    given = workload.inputs.kwargs
    if "input_ids" in given and (tokenizer := _tokenizer(workload)) is not None:
        english = resources.files(__package__).joinpath("english.txt").read_text(encoding="utf-8")
        batches = _tokenised(workload, tokenizer, english, sizes, count)
        return batches, "The data is a page of bundled English. Give your own with --text."
    if hasattr(workload.model, "config") and list(given) == ["pixel_values"]:
        noise, generator = given["pixel_values"], torch.Generator().manual_seed(0)
        if noise.ndim == 4:
            images = [_synthetic_images(noise, generator) for _ in range(count)]
            note = "The data is synthetic pictures. Give your own with --data."
            return [Inputs(kwargs={"pixel_values": each}) for each in images], note
    return [workload.inputs], "The data is random, or from the factory. Give yours with --data."


def from_text(workload: Workload, text: str, sizes: Sizes, count: int) -> list[Inputs]:
    """Batches of token IDs from the model's tokenizer or, if it has none, of UTF-8 bytes."""
    text = text.strip()[: _CHARACTERS_IN_A_TOKEN * sizes.tokens * sizes.batch * count]
    if not text:
        raise ValueError("the text is empty")
    if "input_ids" in workload.inputs.kwargs:
        if (tokenizer := _tokenizer(workload)) is None:
            raise ValueError(f"{workload.name} has no tokenizer: give its token IDs with --data")
        return _tokenised(workload, tokenizer, text, sizes, count)
    embedding = next(
        (each for each in workload.model.modules() if isinstance(each, nn.Embedding)), None
    )
    if embedding is None or embedding.num_embeddings < 256:
        raise ValueError(f"{workload.name} does not read text: give its inputs with --data")
    tokens = torch.tensor(list(text.encode()))
    rows = tokens.unfold(0, min(sizes.tokens, len(tokens)), sizes.tokens)
    return [Inputs((batch,)) for batch in rows.split(sizes.batch)[:count]]


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Read a .npy, .npz or .safetensors file. Nothing is unpickled."""
    with as_model_error(f"cannot read {path}"):
        if path.suffix.lower() == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        with path.open("rb") as file:
            is_numpy = file.read(6) == b"\x93NUMPY"
        if not is_numpy and not (path.suffix.lower() == ".npz" and zipfile.is_zipfile(path)):
            raise ValueError("give a .npy, .npz or .safetensors file, as from numpy.save")
        loaded = np.load(path, allow_pickle=False)
        arrays = {"x": loaded} if is_numpy else dict(loaded)
        return {
            name: torch.from_numpy(each.astype(each.dtype.newbyteorder("="), "C", copy=False))
            for name, each in arrays.items()
        }


def from_tensors(workload: Workload, tensors: dict[str, Tensor], batch: int) -> Iterator[Any]:
    """Batches, split along the first dimension. A single tensor is the model's first argument."""
    tensors = {name: each for name, each in tensors.items() if name not in _TARGETS} or tensors
    lengths = {len(each) if each.ndim else 0 for each in tensors.values()}
    if len(lengths) != 1 or 0 in lengths:
        shapes = ", ".join(f"{name} is {tuple(each.shape)}" for name, each in tensors.items())
        raise ValueError(
            f"all arrays need the same number of samples, and at least one: "
            f"{shapes or 'the file is empty'}"
        )
    has_embedding = any(isinstance(each, nn.Embedding) for each in workload.model.modules())

    def cast(tensor: Tensor) -> Tensor:
        if tensor.is_floating_point() or (len(tensors) == 1 and not has_embedding):
            return tensor.to(workload.dtype)
        return tensor if tensor.dtype == torch.bool else tensor.long()

    for parts in zip(*[each.split(batch) for each in tensors.values()], strict=True):
        named = dict(zip(tensors, map(cast, parts), strict=True))
        if "input_ids" in workload.inputs.kwargs:
            named = {"input_ids": cast(parts[0])} if len(parts) == 1 else named
            yield _for_language_model(workload, named)
        else:
            yield named if len(parts) > 1 else cast(parts[0])


def _tokenizer(workload: Workload) -> Any:
    if not getattr(workload.model, "name_or_path", ""):
        return None
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            workload.model.name_or_path, trust_remote_code=False
        )
    except (OSError, ValueError, TypeError, ImportError):
        return None
    # Without the files, transformers makes a tokenizer that has only special tokens.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) + 1 else None


def _tokenised(
    workload: Workload, tokenizer: Any, text: str, sizes: Sizes, count: int
) -> list[Inputs]:
    most = getattr(workload.model.config, "max_position_embeddings", None) or sizes.tokens
    length = max(min(sizes.tokens, most), tokenizer.num_special_tokens_to_add() + 1)
    rows = tokenizer(text, truncation=True, max_length=length, return_overflowing_tokens=True)
    pieces = [torch.tensor(row) for row in rows["input_ids"][: sizes.batch * count]]
    padded = nn.utils.rnn.pad_sequence(pieces, batch_first=True)
    mask = nn.utils.rnn.pad_sequence(list(map(torch.ones_like, pieces)), batch_first=True)
    return [
        _for_language_model(workload, {"input_ids": ids, "attention_mask": keep})
        for ids, keep in zip(padded.split(sizes.batch), mask.split(sizes.batch), strict=True)
    ]


def _for_language_model(workload: Workload, named: dict[str, Tensor]) -> Inputs:
    """Add the model's other arguments. A decoder gets the encoder's tokens, shifted right."""
    usual = workload.inputs.kwargs
    if "decoder_input_ids" in usual and "decoder_input_ids" not in named and "input_ids" in named:
        start = getattr(workload.model.config, "decoder_start_token_id", None) or 0
        shifted = functional.pad(named["input_ids"][:, :-1], (1, 0), value=start)
        named = named | {"decoder_input_ids": shifted}
        if "attention_mask" in named:
            named["decoder_attention_mask"] = named["attention_mask"]
    return replace(workload.inputs, kwargs=usual | named)


def _synthetic_images(like: Tensor, generator: torch.Generator) -> Tensor:
    """Images of overlapping discs of all sizes, which have a photograph's edges and spectrum.

    On white noise many of a trained network's units never fire.
    """
    count, channels, height, width = like.shape
    y, x = torch.linspace(0, 1, height)[:, None], torch.linspace(0, 1, width)
    pictures = torch.zeros(count, channels, height, width)
    for index in range(1, 100):
        across, down, grey = torch.rand(3, count, 1, 1, 1, generator=generator)
        colour = 3 * (grey - 0.5) + 0.5 * torch.randn(count, channels, 1, 1, generator=generator)
        inside = (x - across) ** 2 + (y - down) ** 2 < (0.7 / index**0.7) ** 2
        pictures = torch.where(inside, colour, pictures)
    return (pictures + 0.1 * torch.randn(like.shape, generator=generator)).to(like.dtype)
