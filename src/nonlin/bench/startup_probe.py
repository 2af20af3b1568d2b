"""A script for a new interpreter: prints, as JSON, the seconds that nonlin's first steps take."""

import importlib
import json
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


def main() -> None:
    seconds = {"import": seconds_for(lambda: importlib.import_module("nonlin"))}
    # torch's first backward pass loads modules of its own, with or without nonlin.
    forward_and_backward(torch.sigmoid)
    seconds["first formula"] = seconds_for(lambda: get_ready(first_formula))
    seconds["next formula"] = seconds_for(lambda: get_ready(next_formula))
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
