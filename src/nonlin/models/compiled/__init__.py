"""What `accelerate` does to a graph of `torch.compile`'s, before the backend gets it.

`projections` edits the graph's calls, and `head` takes the loss out of it. All pointwise work is
left to the backend.
"""

from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from nonlin.models import patches
from nonlin.models.compiled import head, projections

type Backend = Callable[[GraphModule, list[Any]], Callable[..., Any]]


def rewrite_current_graph(follow: Callable[..., Any]) -> None:
    """`follow(function, *args)` is how a part of the graph runs as an accelerated module does."""

    def compile_rewritten(backend: Backend, module: GraphModule, inputs: list[Any]) -> Any:
        split = head.split_off(module)
        projections.rewrite(module)
        compiled = backend(module, inputs)
        if split is None:
            return compiled
        return lambda *args: follow(split.module.forward, *split.arguments(args, compiled(*args)))

    patches.wrap_current_backend(compile_rewritten)
