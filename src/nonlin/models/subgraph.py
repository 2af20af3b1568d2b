"""Finding the deferred calls that one kernel can run.

A formula has one large input, and a gate is the product of two formulas. A sum of two large
tensors, such as a residual or an adapter's output, is therefore computed first, so that the kernel
saves one tensor instead of two.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from nonlin.models.deferred import Expr, identity, spec_of
from nonlin.models.pattern import Pattern

_MAX_CACHED = 1024
_NONE: Mapping[int, Any] = {}

# For each graph structure, the indices of the calls that are fused, and their pattern.
_cache: dict[tuple[Any, ...], tuple[list[int], Pattern | None]] = {}


class Subgraph(NamedTuple):
    """Calls to fuse, of which the last gives the result, and their inputs, the large ones first."""

    pattern: Pattern
    calls: list[Expr]
    leaves: list[Expr | Tensor]
    numbers: list[float]

    @classmethod
    def of(cls, calls: list[Expr], pattern: Pattern) -> "Subgraph":
        leaves = [calls[call].arguments[index] for call, index in pattern.leaves]
        numbers = [float(calls[call].arguments[index]) for call, index in pattern.numbers]
        return cls(pattern, calls, leaves, numbers)

    def values(self, given: Mapping[int, Any] = _NONE) -> list[Any]:
        """The formula's arguments. This computes each leaf whose id is not in `given`."""
        tensors = []
        for leaf, use in zip(self.leaves, self.pattern.uses, strict=True):
            if given.get(id(leaf)) is not None:
                tensors.append(given[id(leaf)])
                continue
            tensor = leaf.compute() if isinstance(leaf, Expr) else leaf
            if not use.has_gradient and tensor.requires_grad:
                tensor = tensor.detach()
            # User code may still write to a tensor that torch would not have saved, so copy it.
            if use.is_newly_saved and not (
                isinstance(leaf, Expr) and leaf.is_private and leaf.users == use.times
            ):
                tensor = tensor.clone()
            tensors.append(tensor)
        return tensors + self.numbers


def largest_subgraph(root: Expr) -> Subgraph | None:
    """The most calls ending in `root` that one kernel can run, or None if `root` is no formula."""
    graph = root.graph()
    places: dict[int, int] = {}
    key: list[Any] = []
    for call in graph:
        key += [places.setdefault(identity(each), len(places)) for each in call.operands]
        key += call.meta, places.setdefault(id(call), len(places)), call.is_reachable
    if (found := _cache.get(whole := tuple(key))) is None:
        if len(_cache) >= _MAX_CACHED:
            _cache.clear()
        calls = _search(graph)
        found = _cache[whole] = [*map(graph.index, calls)], Pattern(calls) if calls else None
    indices, pattern = found
    return None if pattern is None else Subgraph.of([graph[index] for index in indices], pattern)


def _search(graph: list[Expr]) -> list[Expr]:
    """Add calls from the last one backwards, for as long as they form one formula, gate or norm."""
    root, shape = graph[-1], graph[-1].meta.result.shape
    fusible, gates = _fusible(graph)
    frontier: dict[int, Expr | Tensor] = {id(root): root}
    calls: list[Expr] = []
    count = gated = reduces = costly = 0
    for call in reversed(fusible):
        if id(call) not in frontier or (call in gates and (gated or reduces)):
            continue
        gated |= call in gates
        reduces |= call.meta.reduces
        # Work that needs a row statistic, such as exp(x - max), cannot be done before the kernel.
        is_early = not any(each.meta.reduces for each in call.graph())
        costly |= call.meta.is_costly and call.meta.result.shape == shape and is_early
        if reduces and (gated or costly):  # Each pass over a row would repeat that work.
            break
        calls.append(call)
        del frontier[id(call)]
        frontier |= {identity(each): each for each in call.operands}
        large = sum(spec_of(each).shape == shape for each in frontier.values())
        # A row's statistics are fused whole or not at all.
        small = [e for e in fusible if id(e) in frontier and e.meta.result.shape != shape]
        if 1 <= large <= 1 + gated and (len(calls) == 1 or not small):
            count = len(calls)
    return calls[:count][::-1]


def _fusible(graph: list[Expr]) -> tuple[list[Expr], list[Expr]]:
    """The calls that may share the last call's kernel, and the gates among them."""
    root, shape = graph[-1], graph[-1].meta.result.shape
    # For each call, the identity of the one large value that it derives from.
    sources: dict[int, int | None] = {}
    gates = []
    for call in graph:
        meta = call.meta
        if meta.node is None or meta.is_view:
            continue
        if call is not root and (call.is_reachable or meta.is_random):
            continue
        extent = spec_of(call.operands[0]).shape if meta.reduces else shape
        if extent != shape or meta.result.shape not in (shape, (*shape[:-1], 1)):
            continue
        found = {
            sources.get(identity(each), identity(each) if spec_of(each).shape == shape else None)
            for each in call.operands
        } - {None}
        if len(found) <= 1:
            sources[id(call)] = next(iter(found), None)
        elif len(found) == 2 and meta.is_gate:
            sources[id(call)] = id(call)
            gates.append(call)
    return [call for call in graph if id(call) in sources], gates
