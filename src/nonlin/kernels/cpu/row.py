"""The code for one row of a tile: a sweep for the elements, and one more for each reduction
that they wait for."""

import functools
import math
from collections.abc import Sequence

import torch

from nonlin.formula.graph import Node, walk
from nonlin.kernels.cpu.builder import F32, Builder, Value, filled, indices
from nonlin.kernels.cpu.operations import emit, from_library_where
from nonlin.kernels.cpu.storage import ELEMENTS, Stream
from nonlin.kernels.cpu.sweep import Round, sweep
from nonlin.kernels.layout import Variant
from nonlin.kernels.lowering import Program

# Each reduction's neutral value.
_REDUCTIONS = {"row_sum": 0.0, "row_max": -math.inf}

Values = dict[Node, list[Value]]


class Row:
    """Emits a program over `count` columns.

    A node is uniform if it is the same along the row. Those are computed once, in one lane.
    The others are computed for several vectors at a time, to hide each operation's latency.
    """

    def __init__(
        self,
        builder: Builder,
        program: Program,
        variant: Variant,
        streams: Sequence[Stream],
        count: Value,
        lanes: int,
    ) -> None:
        self.builder, self.variant, self.count, self.lanes = builder, variant, count, lanes
        self.inputs = dict(zip(program.variables, streams, strict=False))
        self.outputs = [
            (Node("row_sum", node) if access.sums == "rows" else node, access, stream)
            for node, access, stream in zip(
                program.outputs, variant.outputs, streams[len(self.inputs) :], strict=True
            )
        ]
        self.nodes = walk(node for node, _, _ in self.outputs)
        self.vectors = 4 if len(self.nodes) < 400 else 1
        self.uniform: Values = {}
        # How many sweeps must have ended before a node can be computed.
        self.depth: dict[Node, int] = {}
        self.varying = {node for node, stream in self.inputs.items() if stream.step != 0}
        for node in self.nodes:
            is_reduction = node.op in _REDUCTIONS
            self.depth[node] = is_reduction + max((self.depth[a] for a in node.args), default=0)
            if not is_reduction and not self.varying.isdisjoint(node.args):
                self.varying.add(node)

    def emit(self) -> None:
        written = [output for output in self.outputs if output[1].step != 0]
        last = max((self.depth[node] for node, _, _ in written), default=-1)
        for depth in range(max(self.depth.values()) + 1):
            reductions = [
                n for n in self.nodes if n.op in _REDUCTIONS and self.depth[n] == depth + 1
            ]
            if reductions or depth == last:
                self._sweep(reductions, written if depth == last else [])
        for node, access, stream in self.outputs:
            if access.step == 0:
                stream.store(self.builder, 0, self._uniform(node))

    def _sweep(self, reductions: list[Node], written: list) -> None:
        builder, lanes, vectors = self.builder, self.lanes, self.vectors
        roots = [*(node.args[0] for node in reductions), *(node for node, _, _ in written)]
        nodes = walk(roots, stop=lambda node: node not in self.varying)
        scalars = {
            n: self._uniform(n) for n in nodes if n not in self.varying and not _is_literal(n)
        }
        read = [node for node in nodes if node in self.inputs and node in self.varying]
        streams = [(self.inputs[node], "r") for node in read]
        streams += [(stream, "rw" if access.sums else "w") for _, access, stream in written]
        neutral = [
            filled(F32, lanes, _REDUCTIONS[n.op]) for n in reductions for _ in range(vectors)
        ]

        with sweep(builder, self.count, lanes * vectors, streams, neutral) as now:
            columns = [builder.add(now.column, now.column.type(lanes * i)) for i in range(vectors)]
            values: Values = {n: [builder.spread(v, lanes)] * vectors for n, v in scalars.items()}
            for node, stream in zip(read, now.streams, strict=False):
                values[node] = [stream.load(builder, column, lanes) for column in columns]
            self._compute(nodes, values, lanes, vectors)
            for (node, access, _), stream in zip(written, now.streams[len(read) :], strict=True):
                self._store(stream, columns, values[node], accumulate=bool(access.sums))
            now.carried = self._accumulate(reductions, values, now)

        for index, node in enumerate(reductions):
            totals = now.carried[index * vectors : (index + 1) * vectors]
            self.uniform[node] = [self._across_lanes(node.op, totals)]

    def _compute(self, nodes: list[Node], values: Values, lanes: int, vectors: int) -> None:
        result = ELEMENTS[self.variant.dtype]
        for node in nodes:
            if node in values:
                continue
            parts = [tuple(values[arg][index] for arg in node.args) for index in range(vectors)]
            if node.op == "library_where":
                values[node] = from_library_where(self.builder, node.value, parts)
            else:
                values[node] = [emit(self.builder, node, list(p), lanes, result) for p in parts]

    def _uniform(self, root: Node) -> Value:
        nodes = walk([root], stop=self.uniform.__contains__)
        for node in nodes:
            if node in self.inputs and node not in self.uniform:
                self.uniform[node] = [self.inputs[node].load(self.builder, 0, 1)]
        self._compute(nodes, self.uniform, 1, 1)
        return self.uniform[root][0]

    def _store(
        self, stream: Stream, columns: list[Value], parts: list[Value], accumulate: bool
    ) -> None:
        builder, lanes = self.builder, self.lanes
        if accumulate:
            before = [stream.load(builder, column, lanes) for column in columns]
            parts = list(map(builder.fadd, before, parts))
        any_nan = any(each.dtype not in (None, torch.bfloat16) for each in self.variant.inputs)
        for column, part in zip(columns, parts, strict=True):
            stream.store(builder, column, part, any_nan)

    def _accumulate(self, reductions: list[Node], values: Values, now: Round) -> list[Value]:
        builder, lanes = self.builder, self.lanes
        totals, updated = iter(now.carried), []
        for node in reductions:
            for index, part in enumerate(values[node.args[0]]):
                places = indices(range(index * lanes, (index + 1) * lanes))
                is_real = builder.icmp_signed("<", places, builder.spread(now.valid, lanes))
                term = builder.select(is_real, part, filled(F32, lanes, _REDUCTIONS[node.op]))
                updated.append(self._combine(node.op, next(totals), term))
        return updated

    def _combine(self, op: str, total: Value, term: Value) -> Value:
        if op == "row_sum":
            return self.builder.fadd(total, term)
        return self.builder.select(self.builder.fcmp_ordered(">", term, total), term, total)

    def _across_lanes(self, op: str, totals: list[Value]) -> Value:
        total = functools.reduce(functools.partial(self._combine, op), totals)
        while (half := total.type.count // 2) > 0:
            halves = (self.builder.pick(range(start, start + half), total) for start in (0, half))
            total = self._combine(op, *halves)
        return total


def _is_literal(node: Node) -> bool:
    return node.op in ("constant", "integer")
