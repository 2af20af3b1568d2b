"""Generating a formula's kernel as the source of one Triton function.

The source contains only numbers and generated names, never text from a user.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from nonlin.formula import Formula
from nonlin.formula.graph import REDUCTIONS, Node, rebuild, walk
from nonlin.kernels.cuda.addressing import Addressing
from nonlin.kernels.cuda.blocks import BlockShape
from nonlin.kernels.cuda.operations import expand_rounding, expression, filled
from nonlin.kernels.cuda.text import Text
from nonlin.kernels.layout import Variant
from nonlin.kernels.lowering import lower

# For each reduction: its identity, its step, and its function. Triton's maximum ignores NaN, as
# row_max must.
_REDUCTIONS = {
    "row_sum": ("0.0", "{} + {}", "tl.sum"),
    "row_max": ("float('-inf')", "tl.maximum({}, {})", "tl.max"),
}


def source(formula: Formula, variant: Variant, block: BlockShape, integers: Iterable[str]) -> str:
    """The function `nonlin_kernel`. It takes the inputs, the outputs, and these integers."""
    accesses = (*variant.inputs, *variant.outputs)
    operands = [f"operand{i}{'' if a.dtype else ': tl.float32'}" for i, a in enumerate(accesses)]
    parameters = ", ".join([*operands, *[f"{name}: tl.int64" for name in integers]])
    return f"def nonlin_kernel({parameters}):\n{_Body(formula, variant, block).write()}"


class _Body:
    """The work on one tile. Every value is a float32, int32 or boolean block of two dimensions."""

    def __init__(self, formula: Formula, variant: Variant, block: BlockShape) -> None:
        program = lower(formula, variant, can_flush=False, native=["rough_div"])
        self.variant, self.block, self.text = variant, block, Text()
        self.places = Addressing(self.text, variant, block)
        self.inputs = {node: index for index, node in enumerate(program.variables)}
        self.names: dict[Node, str] = {}
        # The outputs, keyed by `Access.sums` and then by their index among the operands.
        self.outputs: dict[str | None, dict[int, Node]] = {None: {}, "rows": {}, "columns": {}}
        nodes = rebuild(program.outputs, expand_rounding)
        for index, (node, access) in enumerate(zip(nodes, variant.outputs, strict=True)):
            summed = Node("row_sum", node) if access.sums == "rows" else node
            self.outputs[access.sums][len(self.inputs) + index] = summed

    def write(self) -> Text:
        """Write one sweep along the row for each level of reductions, and one for the outputs."""
        text, places, summed = self.text, self.places, self.outputs["columns"]
        along = [*self.outputs[None].values(), *summed.values()]
        roots = [*along, *self.outputs["rows"].values()]
        places.find_tile()
        # Column sums stay in registers until the tile ends. In a loop they accumulate in memory.
        totals = [{i: self._new_total("row_sum") for i in summed} for _ in range(self.block.pieces)]
        with places.each_block_of_rows(is_stacked=bool(summed)):
            if self.block.pieces == 1:
                self._load(roots)
            while pending := self._pending_reductions(roots):
                ready = [each for each in pending if not self._pending_reductions(each.args)]
                self._reduce([each for each in ready if each.args[1:] == ready[0].args[1:]])
            for piece in self._sweep():
                self._compute(along)
                self._store_elements()
                for index, node in summed.items():
                    total = totals[piece][index] if totals else None
                    self._add_to_columns(index, self.names[node], total)
            self._store_row_sums()
        if totals and summed:
            for piece in places.blocks_of_columns():
                for index, total in totals[piece].items():
                    line = f"tl.sum({total}, 0, keep_dims=True)"
                    text.add(f"tl.store({places.pointer(index)}, {line}, lane < width)")
        return text

    def _add_to_columns(self, index: int, term: str, total: str | None) -> None:
        text, places = self.text, self.places
        if total is None:
            line = text.named(places.pointer(index))
            text.add(f"tl.store({line}, tl.load({line}, {places.mask}) + {term}, {places.mask})")
        else:  # Columns beyond the edge are never stored, so they may hold anything.
            text.add(f"{total} += {f'tl.where(has_row, {term}, 0.0)' if places.is_tall else term}")

    def _pending_reductions(self, roots: Iterable[Node]) -> list[Node]:
        return [node for node in self._pending(roots) if node.op in REDUCTIONS]

    def _pending(self, roots: Iterable[Node]) -> list[Node]:
        return [n for n in walk(roots, stop=self.names.__contains__) if n not in self.names]

    @contextmanager
    def _scope(self) -> Iterator[None]:
        """Values that are computed inside cannot be reused after it."""
        outside = dict(self.names)
        yield
        self.names = outside

    def _sweep(self) -> Iterator[int]:
        """Yield each block of the tile's columns. A one-block row is loaded once for all sweeps."""
        if self.block.pieces == 1:
            yield 0
            return
        # Only a barrier stops Triton from merging loads. It also orders the sums in memory.
        self.text.add("tl.debug_barrier()")
        for piece in self.places.blocks_of_columns():
            with self._scope():
                yield piece

    @contextmanager
    def _if_any(self, condition: str) -> Iterator[None]:
        heading = f"if tl.max(tl.max({condition}.to(tl.int32), 1), 0) > 0"
        with self._scope(), self.text.under(heading):
            yield

    def _reduce(self, ready: Sequence[Node]) -> None:
        """Write reductions that share a condition, if any. They are skipped if no row meets it."""
        if condition := ready[0].args[1:]:
            self._compute(condition)
            zeros = f"tl.full(({self.block.rows}, 1), 0.0, tl.float32)"
            results = [self.text.named(zeros) for _ in ready]
            with self._if_any(self.names[condition[0]]):
                self.text.add(*map("{} = {}".format, results, self._reduced(ready)))
        else:
            results = self._reduced(ready)
        self.names.update(zip(ready, results, strict=True))

    def _reduced(self, ready: Sequence[Node]) -> list[str]:
        totals = {node: self._new_total(node.op) for node in ready if not self.block.pieces}
        for _ in self._sweep():
            self._compute([node.args[0] for node in ready])
            for node in ready:
                neutral, step, _function = _REDUCTIONS[node.op]
                term = f"tl.where({self.places.mask}, {self.names[node.args[0]]}, {neutral})"
                if node in totals:
                    self.text.add(f"{totals[node]} = {step.format(totals[node], term)}")
                else:
                    totals[node] = self.text.named(term)
        return [
            self.text.named(f"{_REDUCTIONS[node.op][2]}({terms}, 1, keep_dims=True)")
            for node, terms in totals.items()
        ]

    def _new_total(self, op: str) -> str:
        shape = self.block.rows, self.block.columns
        return self.text.named(f"tl.full({shape}, {_REDUCTIONS[op][0]}, tl.float32)")

    def _compute(self, roots: Sequence[Node]) -> None:
        self._load(roots)
        for node in self._pending(roots):
            args = [self.names[arg] for arg in node.args]
            if node.op == "library_where":
                self.names[node] = self._from_library_where(node.value, *args)
            elif node.op == "position":
                self.names[node] = self.text.named(self.places.position)
            else:
                self.names[node] = self.text.named(expression(node, args, self.variant.dtype))

    def _from_library_where(self, function: str, condition: str, u: str, usual: str) -> str:
        """The condition is rare, so a block in which it never holds skips the library call."""
        result = self.text.named(usual)
        with self._if_any(condition):
            self.text.add(f"{result} = tl.where({condition}, tl.{function}({u}), {usual})")
        return result

    def _load(self, roots: Sequence[Node]) -> None:
        """All loads come before any arithmetic, so that their latencies overlap."""
        text, places = self.text, self.places
        loaded, statements = {}, []
        for node in filter(self.inputs.__contains__, self._pending(roots)):
            index = self.inputs[node]
            access = self.variant.inputs[index]
            if access.dtype is None:
                self.names[node] = text.named(filled(f"operand{index}"))
            elif access.step == 0:
                value = f"tl.load({places.pointer(index)}, {places.row_mask}).to(tl.float32)"
                self.names[node] = text.named(value if places.is_tall else filled(value))
            else:
                loaded[node] = text.new_name()
                statements.append(f"{loaded[node]} = tl.load({places.pointer(index)}, {{mask}})")
        places.masked(statements)
        self.names |= {node: text.named(f"{name}.to(tl.float32)") for node, name in loaded.items()}

    def _store_elements(self) -> None:
        stores = [
            f"tl.store({self.places.pointer(index)}, {self.names[node]}, {{mask}})"
            for index, node in self.outputs[None].items()
        ]
        self.places.masked(stores)

    def _store_row_sums(self) -> None:
        places = self.places
        for index, node in self.outputs["rows"].items():
            pointer = f"{places.pointer(index)} + {filled(0, 'int32')}"
            self.text.add(f"tl.store({pointer}, {self.names[node]}, {places.row_mask})")
