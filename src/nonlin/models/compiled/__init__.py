"""How `accelerate` rewrites a `torch.compile` graph before the backend gets it.

`projections` edits the graph's calls, and `head` takes the loss out of it. All pointwise work is
left to the backend.
"""

from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from nonlin.models import patches
from nonlin.models.compiled import head, projections

type Backend = Callable[[GraphModule, list[Any]], Callable[..., Any]]


def rewrite_current_graph(run_under_mode: Callable[..., Any]) -> None:
    """Rewrite the graph being traced. `run_under_mode(function, *args)` runs its split-off head."""

    def compile_rewritten(backend: Backend, module: GraphModule, inputs: list[Any]) -> Any:
        split = head.split_off(module)
        projections.rewrite(module)
        compiled = backend(module, inputs)
        if split is None:
            return compiled
        return lambda *args: run_under_mode(
            split.module.forward, *split.arguments(args, compiled(*args))
        )

    patches.wrap_current_backend(compile_rewritten)
