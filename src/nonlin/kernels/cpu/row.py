"""The code for one row of a tile.

A sweep is one loop along the row. Each level of nested reductions takes one, and so does writing
the outputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from nonlin.formula.graph import REDUCTIONS, Node, walk
from nonlin.kernels.cpu import reductions
from nonlin.kernels.cpu.builder import F32, I1, I32, Builder, Value, word
from nonlin.kernels.cpu.group import Group
from nonlin.kernels.cpu.operations import emit, from_library_where
from nonlin.kernels.cpu.storage import ELEMENTS, Rounding, Stream
from nonlin.kernels.cpu.sweep import LoopShape, sweep
from nonlin.kernels.layout import Variant
from nonlin.kernels.lowering import Program

_POSITION = Node("position")
# Prefetching this many elements ahead gains a sixth on tensors beyond the cache.
_LOOKAHEAD = 512
# With fewer nodes the processor loads far enough ahead by itself, and prefetching costs a tenth.
_WORTH_PREFETCHING = 20

type Values = dict[Node, list[Value]]


@dataclass(frozen=True)
class Span:
    """One row of a tile: its operands (inputs first), length and first element's flat index."""

    streams: Sequence[Stream]
    count: Value
    position: Value
    scratch: Value


class _Output(NamedTuple):
    node: Node
    stream: Stream
    accumulates: bool = False


class Row:
    """Emits a program for one span.

    A node is uniform if its value is the same in every column. It is computed once, in one lane.
    """

    def __init__(
        self, builder: Builder, program: Program, variant: Variant, span: Span, shape: LoopShape
    ) -> None:
        self.builder, self.variant, self.span, self.shape = builder, variant, span, shape
        self.sources = dict(zip(program.variables, span.streams, strict=False))
        targets = zip(
            program.outputs, variant.outputs, span.streams[len(self.sources) :], strict=True
        )
        self.outputs = [
            _Output(Node("row_sum", n) if a.sums == "rows" else n, stream, a.sums == "columns")
            for n, a, stream in targets
        ]
        self.nodes = walk(output.node for output in self.outputs)
        inputs = zip(program.variables, variant.inputs, strict=True)
        is_slow = len(self.nodes) >= _WORTH_PREFETCHING
        self.prefetched = {node for node, access in inputs if is_slow and not access.repeats}
        any_nan = any(each.dtype not in (None, torch.bfloat16) for each in variant.inputs)
        self.rounding = Rounding(not program.approximates, any_nan)
        self.uniform: Values = {}
        self.varying = {_POSITION, *(node for node, s in self.sources.items() if s.step != 0)}
        # How many sweeps must have ended before a node can be computed.
        self.depth: dict[Node, int] = {}
        for node in self.nodes:
            is_reduction = node.op in REDUCTIONS
            self.depth[node] = is_reduction + max((self.depth[a] for a in node.args), default=0)
            if not is_reduction and not self.varying.isdisjoint(node.args):
                self.varying.add(node)

    def emit(self) -> None:
        along = [output for output in self.outputs if output.stream.step != 0]
        last = max((self.depth[output.node] for output in along), default=-1)
        for depth in range(max(self.depth.values()) + 1):
            ready = [n for n in self.nodes if n.op in REDUCTIONS and self.depth[n] == depth + 1]
            if ready or depth == last:
                self._sweep(ready, along if depth == last else [])
        for node, stream, _ in self.outputs:
            if stream.step == 0:
                stream.store(self.builder, 0, self._uniform(node))

    def _sweep(self, ready: list[Node], outputs: list[_Output]) -> None:
        builder, (lanes, vectors, divides) = self.builder, self.shape
        vectors = min(vectors, 2) if len(ready) > 2 else vectors  # The totals stay in registers.
        roots = [*(node.args[0] for node in ready), *(output.node for output in outputs)]
        nodes = walk(roots, stop=lambda node: node not in self.varying or node in self.sources)
        scalars = {
            n: self._uniform(n) for n in nodes if n not in self.varying and not _is_literal(n)
        }
        read = [node for node in nodes if node in self.sources and node in self.varying]
        kept = [node for node in nodes if node.op == "kept" and node in self.varying - {*read}]
        outputs = [*outputs, *(_Output(node, Stream(self.span.scratch, F32, 1)) for node in kept)]
        streams = [(self.sources[node], "r") for node in read]
        streams += [(output.stream, "rw" if output.accumulates else "w") for output in outputs]

        # After the first sweep this row is in the cache, so prefetch the next row.
        ahead = self.span.count if any(self.depth[o.node] for o in outputs) else word(_LOOKAHEAD)

        def body(group: Group, current: list[Stream], column: Value) -> list[list[Value]]:
            values: Values = {n: [builder.splat(v, lanes)] * vectors for n, v in scalars.items()}
            values |= {node: group.load(s) for node, s in zip(read, current, strict=False)}
            if _POSITION in nodes:
                first = builder.trunc(builder.add(self.span.position, column), I32)
                starts = builder.splat(first, lanes)
                values[_POSITION] = [builder.add(starts, each) for each in group.places()]
            for node, stream in zip(read, current, strict=False):
                if outputs and node in self.prefetched:
                    stream.prefetch(builder, builder.add(group.columns[0], ahead), lanes * vectors)
            self._compute(nodes, values, lanes, vectors)
            for output, stream in zip(outputs, current[len(read) :], strict=True):
                parts = values[output.node]
                if output.accumulates:
                    pairs = zip(group.load(stream), parts, strict=True)
                    parts = [reductions.combine(builder, "row_sum", *each) for each in pairs]
                group.store(stream, parts, self.rounding)
            return [values[node.args[0]] for node in ready]

        reduced = [node.op for node in ready]
        unneeded = [reductions.neutral(op, 1) for op in reduced]
        with builder.only_if(self._is_needed(ready, outputs), unneeded) as once:
            once.carried = sweep(
                builder, self.span.count, LoopShape(lanes, vectors, divides), streams, reduced, body
            )
        self.uniform |= {node: [total] for node, total in zip(ready, once.carried, strict=True)}
        self.sources |= {output.node: output.stream for output in outputs if output.node in kept}

    def _is_needed(self, ready: list[Node], outputs: list[_Output]) -> Value:
        """False only if the sweep has just reductions, which share a condition that is false."""
        conditions = {node.args[1:] for node in ready}
        if outputs or len(conditions) != 1 or conditions == {()}:
            return I1(1)
        ((condition,),) = conditions
        return self.builder.extract_element(self._uniform(condition), I32(0))

    def _compute(self, nodes: list[Node], values: Values, lanes: int, vectors: int) -> None:
        result = ELEMENTS[self.variant.dtype]
        for node in nodes:
            if node in values:
                continue
            parts = [[values[arg][index] for arg in node.args] for index in range(vectors)]
            if node.op == "library_where":
                values[node] = from_library_where(self.builder, node.value, parts)
            else:
                values[node] = [emit(self.builder, node, args, lanes, result) for args in parts]

    def _uniform(self, root: Node) -> Value:
        nodes = walk([root], stop=self.uniform.__contains__)
        for node in nodes:
            if node in self.sources and node not in self.uniform:
                self.uniform[node] = [self.sources[node].load(self.builder, 0, 1)]
        self._compute(nodes, self.uniform, 1, 1)
        return self.uniform[root][0]


def _is_literal(node: Node) -> bool:
    return node.op in ("constant", "integer")
