"""`FeedForward` against the same layers written in torch: time and memory."""

import functools
import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nonlin.bench.compiled import compiled
from nonlin.bench.conditions import settle_allocator, using_threads
from nonlin.bench.inputs import normal
from nonlin.bench.suite import HELD, INFERENCE, PEAK, TRAINING, Case, Options
from nonlin.bench.workloads import Function
from nonlin.measure.memory import allocated
from nonlin.measure.timing import interleaved
from nonlin.nn import FeedForward

TOKENS, FEATURES = 1024, 512

BLOCKS: dict[str, dict[str, Any]] = {
    "gelu": {"activation": "gelu"},
    "gelu, dropout": {"activation": "gelu", "dropout": 0.1},
    "swiglu": {"activation": "silu", "gated": True, "bias": False},
    "swiglu, chunks of 256": {"activation": "silu", "gated": True, "bias": False, "chunk": 256},
}


def feed_forward_cases(options: Options) -> list[Case]:
    """None when the run is about particular functions or sizes of tensor."""
    choices = itertools.product(
        [] if options.is_about_tensors else BLOCKS,
        options.dtypes or ["float32"],
        options.threads or [torch.get_num_threads()],
        (INFERENCE, TRAINING, HELD, PEAK),
    )
    return [
        Case(
            {"block": name, "dtype": dtype, "threads": threads, "measure": measure},
            functools.partial(_measure, name, getattr(torch, dtype), threads, measure, options),
        )
        for name, dtype, threads, measure in choices
    ]


def in_torch(block: FeedForward, activation: str) -> Function:
    """The block's function, from its own weights and torch's operations."""
    activate, chance = getattr(F, activation), block.dropout.p

    def forward(x: Tensor) -> Tensor:
        up = block.up(x)
        hidden = activate(up) if block.gate is None else activate(block.gate(x)) * up
        return block.down(F.dropout(hidden, chance, block.training))

    return forward


def _measure(
    name: str, dtype: torch.dtype, threads: int, measure: str, options: Options
) -> dict[str, float]:
    training = measure != INFERENCE
    block = FeedForward(FEATURES, dtype=dtype, **BLOCKS[name]).train(training)
    x, gradient = (normal((TOKENS, FEATURES), dtype, seed) for seed in range(2))
    leaves = [x.requires_grad_(training), *block.parameters()]

    def backward(output: Tensor) -> object:
        return torch.autograd.grad(output, leaves, gradient) if training else output

    def step(function: Function) -> object:
        return backward(function(x))

    def memory(function: Function) -> int:
        step(function)  # What a first step compiles and caches is no part of a later one.
        use = allocated(lambda: function(x), then=backward)
        return use.held if measure == HELD else use.peak

    settle_allocator()
    with using_threads(threads), torch.set_grad_enabled(training):
        eager = in_torch(block, BLOCKS[name]["activation"])
        functions: dict[str, Function] = {"nonlin": block, "eager": eager}
        if options.compile:
            functions["compile"] = compiled(eager, step, dynamic=False)
        if measure in (HELD, PEAK):
            return {who: memory(function) for who, function in functions.items()}
        calls = {who: functools.partial(step, function) for who, function in functions.items()}
        return interleaved(calls, options.seconds, min_rounds=9)
