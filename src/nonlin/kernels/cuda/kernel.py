"""A formula's whole kernel, as the source of one Triton function.

Only numbers and names made here enter the source, never text from a user.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from nonlin.formula import Formula
from nonlin.formula.graph import REDUCTIONS, Node, rebuild, walk
from nonlin.kernels.cuda.addressing import Addressing
from nonlin.kernels.cuda.blocks import Block
from nonlin.kernels.cuda.operations import adapted, expression, filled
from nonlin.kernels.cuda.text import Text
from nonlin.kernels.layout import Variant
from nonlin.kernels.lowering import lower

# For each reduction: its neutral element, its step, and its function. Triton's maximum passes
# over NaN, as row_max must.
_REDUCTIONS = {
    "row_sum": ("0.0", "{} + {}", "tl.sum"),
    "row_max": ("float('-inf')", "tl.maximum({}, {})", "tl.max"),
}


def source(formula: Formula, variant: Variant, block: Block, integers: Iterable[str]) -> str:
    """The function `nonlin_kernel`. It takes the inputs, the outputs, and these integers."""
    accesses = (*variant.inputs, *variant.outputs)
    operands = [f"operand{i}{'' if a.dtype else ': tl.float32'}" for i, a in enumerate(accesses)]
    parameters = ", ".join([*operands, *[f"{name}: tl.int64" for name in integers]])
    return f"def nonlin_kernel({parameters}):\n{_Body(formula, variant, block).write()}"


class _Body:
    """The work on one tile. Every value is a float32, int32 or boolean block of two dimensions."""

    def __init__(self, formula: Formula, variant: Variant, block: Block) -> None:
        program = lower(formula, variant, can_flush=False)
        self.variant, self.block, self.text = variant, block, Text()
        self.places = Addressing(self.text, variant, block)
        self.inputs = {node: index for index, node in enumerate(program.variables)}
        self.names: dict[Node, str] = {}
        # The outputs, by what is summed of them and then by their index among the operands.
        self.outputs: dict[str | None, dict[int, Node]] = {None: {}, "rows": {}, "columns": {}}
        nodes = rebuild(program.outputs, adapted)
        for index, (node, access) in enumerate(zip(nodes, variant.outputs, strict=True)):
            summed = Node("row_sum", node) if access.sums == "rows" else node
            self.outputs[access.sums][len(self.inputs) + index] = summed

    def write(self) -> Text:
        self.places.find_tile()
        if self.block.sweeps:
            self._long_rows()
        else:
            self._held_rows()
        return self.text

    def _held_rows(self) -> None:
        """Each element is read once, and column sums stay in registers until the tile ends."""
        text, places = self.text, self.places
        places.find_tile_columns()
        totals = {index: self._new_total("row_sum") for index in self.outputs["columns"]}
        with places.each_block_of_rows(is_stacked=bool(totals)):
            self._compute([node for kind in self.outputs.values() for node in kind.values()])
            self._store_elements()
            self._store_row_sums()
            for index, node in self.outputs["columns"].items():
                self._include(totals[index], "row_sum", node)
        for index, total in totals.items():
            line = f"tl.sum({total}, 0, keep_dims=True)"
            text.add(f"tl.store({places.pointer(index)}, {line}, lane < width)")

    def _long_rows(self) -> None:
        """A sweep for each level of reductions, and one to write. Column sums grow in memory."""
        text, places, summed = self.text, self.places, self.outputs["columns"]
        along = [*self.outputs[None].values(), *summed.values()]
        with places.each_block_of_rows(is_stacked=bool(summed)):
            while pending := self._unknown_reductions([*along, *self.outputs["rows"].values()]):
                self._reduce([each for each in pending if not self._unknown_reductions(each.args)])
            with self._sweep():
                self._compute(along)
                self._store_elements()
                for index, node in summed.items():
                    line = text.named(places.pointer(index))
                    total = f"tl.load({line}, {places.mask}) + {self.names[node]}"
                    text.add(f"tl.store({line}, {total}, {places.mask})")
            self._store_row_sums()
            if summed:  # Another thread may read these sums for the next row.
                text.add("tl.debug_barrier()")

    def _unknown_reductions(self, roots: Iterable[Node]) -> list[Node]:
        return [node for node in self._unknown(roots) if node.op in REDUCTIONS]

    def _unknown(self, roots: Iterable[Node]) -> list[Node]:
        return [n for n in walk(roots, stop=self.names.__contains__) if n not in self.names]

    @contextmanager
    def _sweep(self) -> Iterator[None]:
        outside = dict(self.names)
        with self.places.each_block_of_columns():
            yield
        self.names = outside

    def _reduce(self, due: Sequence[Node]) -> None:
        totals = {node: self._new_total(node.op) for node in due}
        with self._sweep():
            self._compute([node.args[0] for node in due])
            for node, total in totals.items():
                self._include(total, node.op, node.args[0])
        for node, total in totals.items():
            self.names[node] = self._across(node.op, total)

    def _new_total(self, op: str) -> str:
        shape = self.block.rows, self.block.columns
        return self.text.named(f"tl.full({shape}, {_REDUCTIONS[op][0]}, tl.float32)")

    def _include(self, total: str, op: str, term: Node) -> None:
        self.text.add(f"{total} = {_REDUCTIONS[op][1].format(total, self._real(op, term))}")

    def _real(self, op: str, term: Node) -> str:
        """The term, but neutral beyond the edges."""
        return f"tl.where({self.places.mask}, {self.names[term]}, {_REDUCTIONS[op][0]})"

    def _across(self, op: str, terms: str) -> str:
        return self.text.named(f"{_REDUCTIONS[op][2]}({terms}, 1, keep_dims=True)")

    def _compute(self, roots: Sequence[Node]) -> None:
        self._load([node for node in self._unknown(roots) if node in self.inputs])
        for node in self._unknown(roots):
            args = [self.names[arg] for arg in node.args]
            if node.op in REDUCTIONS:
                self.names[node] = self._across(node.op, self._real(node.op, node.args[0]))
            elif node.op == "library_where":
                self.names[node] = self._from_library_where(node.value, *args)
            elif node.op == "position":
                self.names[node] = self.text.named(self.places.position)
            else:
                self.names[node] = self.text.named(expression(node, args, self.variant.dtype))

    def _from_library_where(self, function: str, condition: str, u: str, usual: str) -> str:
        """The condition is rare, so a block that nowhere meets it skips the library's function."""
        result = self.text.named(usual)
        with self.text.under(f"if tl.max(tl.max({condition}.to(tl.int32), 1), 0) > 0"):
            self.text.add(f"{result} = tl.where({condition}, tl.{function}({u}), {usual})")
        return result

    def _load(self, nodes: Sequence[Node]) -> None:
        """All loads come before any arithmetic, so that they wait for memory together."""
        text, places = self.text, self.places
        loaded, statements = {}, []
        for node in nodes:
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
