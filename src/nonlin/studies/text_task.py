"""Modelling a text, one character at a time."""

import hashlib
import math
import statistics
import unicodedata
from collections.abc import Sequence
from time import perf_counter

import numpy as np
import torch
from torch import Tensor

from nonlin.studies.adam import StackedAdam
from nonlin.studies.candidate import Candidate
from nonlin.studies.checks import count
from nonlin.studies.task import BLOCKS, DIVERGED, Result, Run, Task, block_scores
from nonlin.studies.transformer import HEAD_WIDTH, Transformer

# The rarer characters, and those that the training text lacks, share one more symbol.
_MAX_SYMBOLS = 255
# Windows on which a score, and a point of a learning curve, is measured.
_SCORE_WINDOWS, _CURVE_WINDOWS = 400, 32


class TextTask(Task):
    metric, higher_is_better = "bits per character", False
    score_range = (0, math.inf)
    lrs = (3e-3, 1e-2, 3e-2)
    seeds = 5

    def __init__(
        self,
        text: str,
        width: int = 48,
        layers: int = 2,
        context: int = 32,
        steps: int = 200,
        batch: int = 16,
    ) -> None:
        width, layers = count("width", width, 16, 2048), count("layers", layers, 1, 64)
        if width % HEAD_WIDTH:
            raise ValueError(
                f"width must be a multiple of {HEAD_WIDTH}, the head size, got {width}."
            )
        self.context = context = count("context", context, 1, 8192)
        self.steps, self.batch = count("steps", steps, 1, 10**7), count("batch", batch, 1, 4096)
        encoded = unicodedata.normalize("NFC", text).strip().encode("utf-32-le")
        points = np.frombuffer(encoded, "<u4")
        if len(points) < (least := 10 * BLOCKS * (context + 1)):
            raise ValueError(
                f"The text is too short: {len(points):,} characters, where a context of {context} "
                f"needs {least:,}. For a table, name its target."
            )
        # The splits are contiguous, since overlapping windows would leak.
        ends = [len(points) * 8 // 10, len(points) * 9 // 10]
        counts = np.bincount(points[: ends[0]], minlength=points.max() + 1)
        common = np.argsort(-counts, kind="stable")[: min(_MAX_SYMBOLS, (counts > 0).sum())]
        if len(common) < 2:
            raise ValueError("The text repeats one character, so there is nothing to predict.")
        codes = np.full(len(counts), len(common), np.uint8)
        codes[common] = range(len(common))
        self.training, self.validation, self.test = torch.from_numpy(codes[points]).tensor_split(
            ends
        )
        self._sizes = len(common) + 1, width, layers, context

        seen = self.training.bincount(minlength=len(common) + 1) + 1.0
        bits = -(seen / seen.sum()).log2()
        self.guess = block_scores(bits[self._windows(self.test)[:, 1:].flatten()]).tolist()
        self.settings = {"task": "text", "data": hashlib.sha256(encoded).hexdigest()}
        self.settings |= {"width": width, "layers": layers, "context": context}
        self.settings |= {"steps": self.steps, "batch": self.batch}
        self.description = (
            f"The next of {len(points):,} characters, by a transformer of {layers} layers and "
            f"width {width}; {steps:,} Adam steps of {batch} windows of {context}."
        )

    def parameters(self, candidate: Candidate) -> int:
        return sum(each.numel() for each in Transformer(candidate, 0, *self._sizes).parameters())

    def train(self, runs: Sequence[Run]) -> list[Result]:
        (run,) = runs
        model = Transformer(run.candidate, run.seed, *self._sizes)
        steps, checkpoints = run.steps(self.steps), run.checkpoints(self.steps)
        adam = StackedAdam([(each, each.new_tensor(run.lr)) for each in model.parameters()], steps)
        windows = self.training.unfold(0, self.context + 1, 1)
        generator = torch.Generator().manual_seed(run.seed + 2**31)
        curve, times = [], []
        for step in range(1, steps + 1):
            start = perf_counter()
            batch = windows[torch.randint(len(windows), (self.batch,), generator=generator)]
            adam.step(model(batch.long()).mean())
            times.append(perf_counter() - start)
            if step in checkpoints:
                curve.append(
                    (step, self._bits(model, self.validation, _CURVE_WINDOWS).mean().item())
                )

        validation = self._bits(model, self.validation).mean().item()
        if not run.tested:
            return [Result(validation)]
        train = self._bits(model, self.training).mean().item()
        is_stable = train < DIVERGED * math.log2(self._sizes[0])
        test = block_scores(self._bits(model, self.test)).tolist()
        seconds = statistics.median(times)
        return [Result(validation if is_stable else None, test, train, curve, seconds)]

    def _windows(self, text: Tensor, limit: int = _SCORE_WINDOWS) -> Tensor:
        """Evenly spread over the text, in order, and without overlap."""
        stride = max(self.context, len(text) // limit)
        return text.unfold(0, self.context + 1, stride)[:limit].long()

    @torch.no_grad()
    def _bits(self, model: Transformer, text: Tensor, limit: int = _SCORE_WINDOWS) -> Tensor:
        batches = self._windows(text, limit).split(2 * self.batch)
        return torch.cat([model(batch) for batch in batches]) / math.log(2)
