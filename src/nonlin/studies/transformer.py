"""A small pre-norm transformer that predicts the next character."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nonlin.nn import FeedForward, LayerNorm
from nonlin.studies.candidate import Candidate

HEAD_WIDTH = 16


class DecoderLayer(nn.Module):
    def __init__(self, candidate: Candidate, width: int) -> None:
        super().__init__()
        self.attention_norm, self.ffn_norm = LayerNorm(width), LayerNorm(width)
        self.qkv_proj = nn.Linear(width, 3 * width, bias=False)
        self.out_proj = nn.Linear(width, width, bias=False)
        hidden = round(8 * width / 3) if candidate.gated else 4 * width
        self.feed_forward = FeedForward(width, hidden, candidate.module(), candidate.gated, False)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv_proj(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_WIDTH))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out_proj(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(self.ffn_norm(x))


class Transformer(nn.Module):
    def __init__(
        self, candidate: Candidate, seed: int, symbols: int, width: int, layers: int, context: int
    ) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            self.symbols, self.positions = (
                nn.Embedding(symbols, width),
                nn.Embedding(context, width),
            )
            self.blocks = nn.Sequential(*(DecoderLayer(candidate, width) for _ in range(layers)))
            self.norm, self.head = LayerNorm(width), nn.Linear(width, symbols)
        self.float()
        self._initialise(candidate.gain, seed, layers)

    @torch.no_grad()
    def _initialise(self, gain: float, seed: int, layers: int) -> None:
        # Together the residual branches add a variance of 1.
        scales = {"out_proj": (2 * layers) ** -0.5, "down": gain * (2 * layers) ** -0.5}
        # The feed-forward blocks are initialised last, so plain and gated models share all other
        # weights.
        parts = sorted(self.named_modules(), key=lambda part: "feed_forward" in part[0])
        generator = torch.Generator().manual_seed(seed)
        for name, part in parts:
            if isinstance(part, nn.Linear | nn.Embedding):
                scale = scales.get(name.rpartition(".")[2], 1)
                part.weight.normal_(0, scale / part.weight.shape[1] ** 0.5, generator=generator)
        self.head.bias.zero_()

    def forward(self, windows: Tensor) -> Tensor:
        """The loss at each symbol after a window's first."""
        x = self.symbols(windows[:, :-1]) + self.positions.weight
        logits = self.head(self.norm(self.blocks(x))).flatten(0, 1)
        return F.cross_entropy(logits, windows[:, 1:].flatten(), reduction="none")
