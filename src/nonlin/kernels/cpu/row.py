"""The code for one row of a tile: a sweep for each level of reductions, and one to write."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from nonlin.formula.graph import REDUCTIONS, Node, walk
from nonlin.kernels.cpu import reductions
from nonlin.kernels.cpu.builder import F32, I32, Builder, Value, indices
from nonlin.kernels.cpu.operations import emit, from_library_where
from nonlin.kernels.cpu.storage import ELEMENTS, Stream
from nonlin.kernels.cpu.sweep import sweep
from nonlin.kernels.layout import Variant
from nonlin.kernels.lowering import Program

_POSITION = Node("position")
# Independent vectors in each round, to hide latency. A long formula has enough work without.
_VECTORS, _LONG_FORMULA = 4, 400

Values = dict[Node, list[Value]]


@dataclass(frozen=True)
class Span:
    """Where a row lies: its operands, inputs first, and the flat index of its first element."""

    streams: Sequence[Stream]
    count: Value
    position: Value
    scratch: Value


class _Output(NamedTuple):
    node: Node
    stream: Stream
    accumulates: bool = False


class Row:
    """Emits a program over a span.

    A node is uniform if it is the same along the row. Those are computed once, in one lane.
    """

    def __init__(
        self, builder: Builder, program: Program, variant: Variant, span: Span, lanes: int
    ) -> None:
        self.builder, self.variant, self.span, self.lanes = builder, variant, span, lanes
        self.sources = dict(zip(program.variables, span.streams, strict=False))
        targets = zip(
            program.outputs, variant.outputs, span.streams[len(self.sources) :], strict=True
        )
        self.outputs = [
            _Output(Node("row_sum", n) if a.sums == "rows" else n, stream, a.sums == "columns")
            for n, a, stream in targets
        ]
        self.nodes = walk(output.node for output in self.outputs)
        self.vectors = _VECTORS if len(self.nodes) < _LONG_FORMULA else 1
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
            due = [n for n in self.nodes if n.op in REDUCTIONS and self.depth[n] == depth + 1]
            if due or depth == last:
                self._sweep(due, along if depth == last else [])
        for node, stream, _ in self.outputs:
            if stream.step == 0:
                stream.store(self.builder, 0, self._uniform(node))

    def _sweep(self, due: list[Node], outputs: list[_Output]) -> None:
        builder, lanes, vectors = self.builder, self.lanes, self.vectors
        roots = [*(node.args[0] for node in due), *(output.node for output in outputs)]
        nodes = walk(roots, stop=lambda node: node not in self.varying or node in self.sources)
        scalars = {n: self._uniform(n) for n in nodes if n not in self.varying and not _literal(n)}
        read = [node for node in nodes if node in self.sources and node in self.varying]
        kept = [node for node in nodes if node.op == "kept" and node in self.varying - {*read}]
        outputs = [*outputs, *(_Output(node, Stream(self.span.scratch, F32, 1)) for node in kept)]
        streams = [(self.sources[node], "r") for node in read]
        streams += [(output.stream, "rw" if output.accumulates else "w") for output in outputs]
        neutral = [reductions.neutral(node.op, lanes) for node in due for _ in range(vectors)]

        with sweep(builder, self.span.count, lanes * vectors, streams, neutral) as now:
            columns = [builder.add(now.column, now.column.type(lanes * i)) for i in range(vectors)]
            places = [indices(range(lanes * i, lanes * (i + 1))) for i in range(vectors)]
            values: Values = {n: [builder.spread(v, lanes)] * vectors for n, v in scalars.items()}
            for node, stream in zip(read, now.streams, strict=False):
                values[node] = [stream.load(builder, column, lanes) for column in columns]
            if _POSITION in nodes:
                first = builder.trunc(builder.add(self.span.position, now.true_column), I32)
                values[_POSITION] = [builder.add(builder.spread(first, lanes), p) for p in places]
            self._compute(nodes, values, lanes, vectors)
            for output, stream in zip(outputs, now.streams[len(read) :], strict=True):
                self._store(stream, columns, values[output.node], output.accumulates)
            terms = [
                (n.op, *each) for n in due for each in zip(values[n.args[0]], places, strict=True)
            ]
            now.carried = [
                reductions.include(builder, op, total, term, place, now.valid)
                for total, (op, term, place) in zip(now.carried, terms, strict=True)
            ]

        self.sources |= {output.node: output.stream for output in outputs if output.node in kept}
        for index, node in enumerate(due):
            totals = now.carried[index * vectors : (index + 1) * vectors]
            self.uniform[node] = [reductions.finish(builder, node.op, totals)]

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

    def _store(self, stream: Stream, columns: list[Value], parts: list[Value], add: bool) -> None:
        builder = self.builder
        any_nan = any(each.dtype not in (None, torch.bfloat16) for each in self.variant.inputs)
        for column, part in zip(columns, parts, strict=True):
            total = builder.fadd(stream.load(builder, column, self.lanes), part) if add else part
            stream.store(builder, column, total, any_nan)


def _literal(node: Node) -> bool:
    return node.op in ("constant", "integer")
