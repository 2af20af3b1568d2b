"""`FeedForward` as shares of the multiply-add limit, and at sizes where it could lose."""

import functools
import itertools
from typing import NamedTuple

import torch

from nonlin.bench.compiled import compiled
from nonlin.bench.conditions import settle_allocator, using_threads
from nonlin.bench.feed_forward import in_torch
from nonlin.bench.inputs import normal
from nonlin.bench.limit import beside_limit, multiply_adds, share_of_limit
from nonlin.bench.suite import INFERENCE, TRAINING, Case, Options, Suite
from nonlin.bench.targets import at_least, over_both_peers, ratio, where
from nonlin.bench.workloads import Function
from nonlin.measure.timing import interleaved
from nonlin.nn import FeedForward


class Size(NamedTuple):
    tokens: int
    width: int


_USUAL = [Size(1024, width) for width in (384, 768, 2048)]
_UNUSUAL = [*(Size(tokens, 768) for tokens in (1, 8, 33, 130)), Size(8192, 256), Size(500, 1001)]


def _cases(sizes: list[Size], is_usual: bool, options: Options) -> list[Case]:
    most = torch.get_num_threads()
    choices = itertools.product(
        [] if options.is_about_tensors else sizes,
        ("gelu", "swiglu"),
        options.dtypes or (["float32"] if is_usual else ["float32", "bfloat16"]),
        options.threads or ([most] if is_usual else sorted({1, most})),
        (INFERENCE, TRAINING),
    )
    return [
        Case(
            size._asdict()
            | {"block": name, "dtype": dtype, "threads": threads, "measure": measure},
            functools.partial(_measure, size, name, dtype, threads, measure, is_usual, options),
        )
        for size, name, dtype, threads, measure in choices
        # Without instructions for it, torch takes minutes over a large bfloat16 product.
        if dtype == "float32" or size.tokens <= 33
    ]


def _measure(
    size: Size, name: str, dtype: str, threads: int, measure: str, is_usual: bool, options: Options
) -> dict[str, float]:
    gated, training, kind = name == "swiglu", measure == TRAINING, getattr(torch, dtype)
    activation = "silu" if gated else name
    block = FeedForward(size.width, None, activation, gated, bias=not gated, dtype=kind)
    x, gradient = (normal(size, kind, seed) for seed in range(2))
    leaves = [x.requires_grad_(training), *block.parameters()]

    def step(function: Function) -> object:
        return torch.autograd.grad(function(x), leaves, gradient) if training else function(x)

    settle_allocator()
    with using_threads(threads), torch.set_grad_enabled(training):
        functions: dict[str, Function] = {"nonlin": block, "eager": in_torch(block, activation)}
        if options.compile and is_usual:
            functions["compile"] = compiled(functions["eager"], step, dynamic=False)
        calls = {who: functools.partial(step, function) for who, function in functions.items()}
        if not is_usual or dtype != "float32":
            return interleaved(calls, options.seconds, min_rounds=9)
        return beside_limit(calls, multiply_adds(calls["eager"]), options.seconds, min_rounds=9)


PRODUCTS = Suite(
    "products",
    "FeedForward, and the time that its products' multiply-adds take at the processor's limit",
    functools.partial(_cases, _USUAL, True),
    [
        at_least(0.88, "inference, share of the limit", where(share_of_limit, measure=INFERENCE)),
        at_least(0.83, "training, share of the limit", where(share_of_limit, measure=TRAINING)),
        over_both_peers(),
    ],
)

ODD_BLOCKS = Suite(
    "odd-blocks",
    "FeedForward on few tokens and many, at odd widths, on one thread and in bfloat16",
    functools.partial(_cases, _UNUSUAL, False),
    [at_least(0.97, "speed-up over eager, worst cell", ratio("eager", "nonlin"))],
)
