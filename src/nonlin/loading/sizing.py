"""Choosing the input size when the user gives none."""

from typing import Any

from torch import nn

from nonlin.workloads.inputs import Sizes, transformers_model

_TOKENS, _MIN_TOKENS, _GPU_BATCH = 512, 128, 8
# Parameters times tokens. A step of this size takes about 5 s on two cores, and a trial a minute.
_CPU_WORK = 1.4e11


def typical_sizes(
    model: nn.Module,
    batch: int | None,
    tokens: int | None,
    shape: tuple[int, ...] | None,
    on_gpu: bool = False,
) -> Sizes:
    """Up to 4 × 512 tokens for a transformers model of text: fewer if it is large or short."""
    inner = transformers_model(model)
    if inner is None:
        return Sizes(batch or Sizes.batch, tokens or Sizes.tokens, shape)
    positions, are_learned = _positions(inner)
    if tokens and are_learned and tokens > positions:
        raise ValueError(f"it has {positions} positions, but --tokens is {tokens}")
    if inner.main_input_name != "input_ids":
        batch = batch or (shape[0] if shape else Sizes.batch)
        return Sizes(batch, tokens or min(Sizes.tokens, positions), shape)

    length = tokens or min(_TOKENS, positions)
    if on_gpu:
        return Sizes(batch or _GPU_BATCH, length, shape)
    affordable = _CPU_WORK / sum(parameter.numel() for parameter in model.parameters())
    while not tokens and length > affordable and length // 2 >= _MIN_TOKENS:
        length //= 2
    fitted = next((count for count in (Sizes.batch, 2) if count * length <= affordable), 1)
    return Sizes(batch or fitted, length, shape)


def _positions(model: Any) -> tuple[int, bool]:
    """The model's longest sequence, and whether a position embedding makes longer ones an error."""
    config = model.config.get_text_config()
    names = ("max_position_embeddings", "max_target_positions")
    limit = next((n for name in names if (n := getattr(config, name, None) or 0) > 0), None)
    if limit is None:
        return _TOKENS, False
    for name, table in model.named_modules():
        is_positional = "position" in name or name.endswith("wpe")
        if is_positional and isinstance(table, nn.Embedding) and table.num_embeddings == limit:
            # RoBERTa and similar models number positions from after the padding index.
            return limit - (0 if table.padding_idx is None else table.padding_idx + 1), True
    return limit, False
