"""`FeedForward` against the same layers written in torch: time and memory."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nonlin.bench.compiled import compiled
from nonlin.bench.conditions import settle_allocator, using_threads
from nonlin.bench.inputs import normal
from nonlin.bench.limit import beside_limit, multiply_adds, share_of_limit
from nonlin.bench.suite import HELD, INFERENCE, PEAK, TRAINING, Case, Options, Suite, combined
from nonlin.bench.targets import at_least, over_both_peers, ratio, where
from nonlin.bench.workloads import Function
from nonlin.measure.memory import allocated
from nonlin.measure.timing import interleaved
from nonlin.nn import FeedForward

BLOCKS: dict[str, dict[str, Any]] = {
    "gelu": {"activation": "gelu"},
    "swiglu": {"activation": "silu", "gated": True, "bias": False},
    "gelu, dropout": {"activation": "gelu", "dropout": 0.1},
    "swiglu, chunks of 256": {"activation": "silu", "gated": True, "bias": False, "chunk": 256},
}
_PLAIN_BLOCKS = ("gelu", "swiglu")

# At this many tokens, torch.compile and the multiply-add limit are timed too.
USUAL_TOKENS = 1024


class Size(NamedTuple):
    tokens: int
    width: int


def block_cases(
    sizes: Sequence[Size],
    options: Options,
    blocks: Sequence[str] = _PLAIN_BLOCKS,
    measures: Sequence[str] = (INFERENCE, TRAINING),
    dtype: str = "float32",
    threads: int | None = None,
) -> list[Case]:
    choices = itertools.product(
        [] if options.is_about_tensors else sizes,
        blocks,
        options.dtypes or [dtype],
        options.threads or [threads or torch.get_num_threads()],
        measures,
    )
    return [
        Case(
            size._asdict()
            | {"block": name, "dtype": dtype, "threads": threads, "measure": measure},
            functools.partial(_measure, size, name, dtype, threads, measure, options),
        )
        for size, name, dtype, threads, measure in choices
    ]


def in_torch(block: FeedForward, activation: str) -> Function:
    """The block's function, from its own weights and torch's operations."""
    activate, p = getattr(F, activation), block.dropout.p

    def forward(x: Tensor) -> Tensor:
        up = block.up(x)
        hidden = activate(up) if block.gate is None else activate(block.gate(x)) * up
        return block.down(F.dropout(hidden, p, block.training))

    return forward


def _measure(
    size: Size, name: str, dtype_name: str, threads: int, measure: str, options: Options
) -> dict[str, float]:
    training, dtype = measure != INFERENCE, getattr(torch, dtype_name)
    is_usual = size.tokens == USUAL_TOKENS
    block = FeedForward(size.width, dtype=dtype, **BLOCKS[name]).train(training)
    x, grad_output = (normal(size, dtype, seed) for seed in range(2))
    leaves = [x.requires_grad_(training), *block.parameters()]

    def backward(output: Tensor) -> object:
        return torch.autograd.grad(output, leaves, grad_output) if training else output

    def step(function: Function) -> object:
        return backward(function(x))

    def memory(function: Function) -> int:
        step(function)  # The first step compiles and fills caches.
        use = allocated(lambda: function(x), then=backward)
        return use.held if measure == HELD else use.peak

    settle_allocator()
    with using_threads(threads), torch.set_grad_enabled(training):
        eager = in_torch(block, BLOCKS[name]["activation"])
        functions: dict[str, Function] = {"nonlin": block, "eager": eager}
        if options.compile and is_usual:
            functions["compile"] = compiled(eager, step, dynamic=False)
        if measure in (HELD, PEAK):
            return {who: memory(function) for who, function in functions.items()}
        calls = {who: functools.partial(step, function) for who, function in functions.items()}
        if is_usual and dtype == torch.float32:
            return beside_limit(calls, multiply_adds(calls["eager"]), options.seconds, min_rounds=9)
        return interleaved(calls, options.seconds, min_rounds=9)


_USUAL = [Size(USUAL_TOKENS, width) for width in (384, 768, 2048)]
_FEW_TOKENS = [Size(tokens, 768) for tokens in (1, 8, 33)]
_UNUSUAL = [*_FEW_TOKENS, Size(130, 768), Size(8192, 256), Size(500, 1001)]
_AT_USUAL_SIZE = {"tokens": USUAL_TOKENS, "block": _PLAIN_BLOCKS.__contains__}

FEED_FORWARD = Suite(
    "feed-forward",
    "FeedForward on 1 to 8,192 tokens, also at odd widths, on one thread and in bfloat16",
    combined(
        functools.partial(block_cases, _USUAL),
        functools.partial(
            block_cases, _USUAL[1:2], blocks=[*BLOCKS], measures=(INFERENCE, TRAINING, HELD, PEAK)
        ),
        functools.partial(block_cases, _UNUSUAL),
        functools.partial(block_cases, _UNUSUAL, threads=1),
        # Without instructions for it, torch takes minutes over a large bfloat16 product.
        functools.partial(block_cases, _FEW_TOKENS, dtype="bfloat16"),
    ),
    [
        *(
            at_least(
                bound,
                f"{measure}, share of the limit",
                where(share_of_limit, measure=measure, **_AT_USUAL_SIZE),
            )
            for measure, bound in ((INFERENCE, 0.88), (TRAINING, 0.83))
        ),
        over_both_peers(**_AT_USUAL_SIZE),
        at_least(
            0.97,
            "other sizes: speed-up over eager, worst cell",
            where(ratio("eager", "nonlin"), tokens=lambda tokens: tokens != USUAL_TOKENS),
        ),
    ],
)
