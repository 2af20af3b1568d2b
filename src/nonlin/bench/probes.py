"""A script for a new interpreter: runs the probe that its argument names, and prints JSON.

nonlin is imported only inside functions, since its import is one of the things measured.
"""

import functools
import gc
import importlib
import json
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor


def first_formula(x: Tensor) -> Tensor:
    return x * torch.tanh(torch.log(1 + torch.exp(1.5 * x)))


def next_formula(x: Tensor) -> Tensor:
    return x * torch.sigmoid(2 * x) + 0.1 * torch.sin(x)


def forward_and_backward(function: Callable[[Tensor], Tensor]) -> None:
    x = torch.randn(2**16, requires_grad=True)
    function(x).backward(torch.ones_like(x))


def get_ready(formula: Callable[[Tensor], Tensor]) -> None:
    import nonlin

    forward_and_backward(nonlin.activation(formula))


def seconds_for(step: Callable[[], object]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def startup() -> dict[str, float]:
    seconds = {"import": seconds_for(lambda: importlib.import_module("nonlin"))}
    # torch's first backward pass loads modules of its own, with or without nonlin.
    forward_and_backward(torch.sigmoid)
    seconds["first formula"] = seconds_for(lambda: get_ready(first_formula))
    seconds["next formula"] = seconds_for(lambda: get_ready(next_formula))
    return seconds


def narrow_model(kind: str, layers: int) -> torch.nn.Module:
    if kind == "demo":
        from nonlin.workloads.demo import Transformer

        return Transformer(width=64, depth=layers)
    from transformers import LlamaConfig, LlamaModel

    sizes = {"hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 4}
    return LlamaModel(LlamaConfig(vocab_size=100, num_hidden_layers=layers, **sizes))


def depth(kind: str, layers: int) -> dict[str, float]:
    """The first call also loads and compiles; later ones show the cost of the layers alone."""
    import nonlin

    first, *later = [
        seconds_for(functools.partial(nonlin.accelerate, narrow_model(kind, layers)))
        for _ in range(4)
    ]
    return {"first call": first, "later call": min(later)}


def growth(job: str, warm_up: int, count: int) -> dict[str, float]:
    """How many more bytes are resident after the warm-up, and then after `count` more steps."""
    import psutil

    import nonlin

    x, gradient = torch.randn(64, requires_grad=True), torch.ones(64)

    def resident_after(steps: range) -> int:
        for step in steps:
            if job == "calls":
                nonlin.gelu(x).backward(gradient)
            else:
                nonlin.get(f"x * sigmoid({2 + step} * x)")(gradient)
        gc.collect()
        return psutil.Process().memory_info().rss

    start = resident_after(range(1))
    warm = resident_after(range(1, warm_up))
    end = resident_after(range(warm_up, warm_up + count))
    return {"warm-up": warm - start, "growth": end - warm}


if __name__ == "__main__":
    name, *arguments = json.loads(sys.argv[1])
    print(json.dumps(globals()[name](*arguments)))
