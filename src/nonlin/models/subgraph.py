"""The deferred calls that one kernel can run.

A formula has one large input. A gate is the product of two such. So a sum of two large tensors, as
of a residual or an adapter, is computed first, and a kernel saves that one tensor and not both.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from nonlin.models.deferred import Expr, identity, kind_of
from nonlin.models.pattern import Pattern

_MOST_KNOWN = 1024
_NONE: Mapping[int, Any] = {}

# For each structure of a graph, which of its calls are fused, and their pattern.
_known: dict[tuple[Any, ...], tuple[list[int], Pattern | None]] = {}


class Subgraph(NamedTuple):
    """The last of the `calls` gives the result. The large `leaves` come first."""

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
        """The formula's arguments. This computes the leaves, but for those `given` by their id."""
        tensors = []
        for leaf, use in zip(self.leaves, self.pattern.uses, strict=True):
            if given.get(id(leaf)) is not None:
                tensors.append(given[id(leaf)])
                continue
            tensor = leaf.compute() if isinstance(leaf, Expr) else leaf
            if not use.has_gradient and tensor.requires_grad:
                tensor = tensor.detach()
            # The user's code may still write into a tensor that torch would not have saved.
            if use.is_newly_saved and not (
                isinstance(leaf, Expr) and leaf.is_private and leaf.users == use.times
            ):
                tensor = tensor.clone()
            tensors.append(tensor)
        return tensors + self.numbers


def largest_subgraph(root: Expr) -> Subgraph | None:
    """None if not even the call itself is a formula or a gate."""
    graph = root.graph()
    places: dict[int, int] = {}
    key: list[Any] = []
    for call in graph:
        key += [places.setdefault(identity(each), len(places)) for each in call.operands]
        key += call.meta, places.setdefault(id(call), len(places)), call.is_reachable
    if (found := _known.get(whole := tuple(key))) is None:
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        calls = _search(graph)
        found = _known[whole] = [*map(graph.index, calls)], Pattern(calls) if calls else None
    indices, pattern = found
    return None if pattern is None else Subgraph.of([graph[index] for index in indices], pattern)


def _search(graph: list[Expr]) -> list[Expr]:
    """From the last call backwards, for as long as the kernel stays simple."""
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
        # What needs a row's statistic, as exp(x - max) does, cannot be done beforehand.
        is_early = not any(each.meta.reduces for each in call.graph())
        costly |= call.meta.is_costly and call.meta.result.shape == shape and is_early
        if reduces and (gated or costly):  # Each sweep along a row would repeat that work.
            break
        calls.append(call)
        del frontier[id(call)]
        frontier |= {identity(each): each for each in call.operands}
        large = sum(kind_of(each).shape == shape for each in frontier.values())
        # A row's statistics are fused whole or not at all.
        small = [e for e in fusible if id(e) in frontier and e.meta.result.shape != shape]
        if 1 <= large <= 1 + gated and (len(calls) == 1 or not small):
            count = len(calls)
    return calls[:count][::-1]


def _fusible(graph: list[Expr]) -> tuple[list[Expr], list[Expr]]:
    """The calls that may share the last one's kernel, and which of those are gates."""
    root, shape = graph[-1], graph[-1].meta.result.shape
    # The one large value from which each derives.
    sources: dict[int, int | None] = {}
    gates = []
    for call in graph:
        meta = call.meta
        if meta.node is None or meta.is_view:
            continue
        if call is not root and (call.is_reachable or meta.is_random):
            continue
        extent = kind_of(call.operands[0]).shape if meta.reduces else shape
        if extent != shape or meta.result.shape not in (shape, (*shape[:-1], 1)):
            continue
        found = {
            sources.get(identity(each), identity(each) if kind_of(each).shape == shape else None)
            for each in call.operands
        } - {None}
        if len(found) <= 1:
            sources[id(call)] = next(iter(found), None)
        elif len(found) == 2 and meta.is_gate:
            sources[id(call)] = id(call)
            gates.append(call)
    return [call for call in graph if id(call) in sources], gates
