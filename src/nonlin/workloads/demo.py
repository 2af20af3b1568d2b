"""A small transformer with random weights, for trying nonlin without downloading anything."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY = 1000


class TanhGELU(nn.Module):
    """GELU's tanh form spelled out operation by operation, as GPT-2 and many others have it."""

    def forward(self, x: Tensor) -> Tensor:
        inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
        return 0.5 * x * (1 + torch.tanh(inner))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.projection = nn.Linear(width, 3 * width)
        self.merge = nn.Linear(width, width)
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.activation = TanhGELU()
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attend(self.attention_norm(x))
        return x + self.down(self.activation(self.up(self.norm(x))))

    def attend(self, x: Tensor) -> Tensor:
        packed = self.projection(x).unflatten(-1, (3, self.heads, -1))
        query, key, value = packed.permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.merge(mixed.transpose(1, 2).flatten(2))


class Transformer(nn.Module):
    """A causal decoder from token numbers to hidden states."""

    def __init__(self, width: int = 256, depth: int = 4, heads: int = 4) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.norm(self.blocks(self.embedding(tokens)))


def tiny() -> Transformer:
    """A transformer so small that Python overhead takes all of its time."""
    return Transformer(width=32, depth=2)
