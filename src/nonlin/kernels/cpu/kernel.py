"""The outer loops of a formula's kernel: over tiles, and over the rows of each tile."""

from llvmlite import ir

from nonlin.formula import Formula
from nonlin.formula.graph import REDUCTIONS, walk
from nonlin.kernels.cpu.builder import F64, POINTER, VOID, Builder, Value, word
from nonlin.kernels.cpu.jit import Code
from nonlin.kernels.cpu.row import Row, Span
from nonlin.kernels.cpu.storage import ELEMENTS, Stream
from nonlin.kernels.cpu.sweep import LoopShape
from nonlin.kernels.cpu.target import Target
from nonlin.kernels.cpu.tasks import worker
from nonlin.kernels.layout import Access, Variant
from nonlin.kernels.lowering import Program, lower


def build(formula: Formula, variant: Variant, target: Target, widest: int, divides: bool) -> Code:
    """Build a kernel that handles up to `widest` columns in one iteration.

    `divides` says whether `widest` divides the row length. The kernel reads its arguments in the
    order in which `binding` packs them.
    """
    program = lower(formula, variant, can_flush=True)
    accesses = (*variant.inputs, *variant.outputs)
    needs_scratch = any(node.op == "kept" for node in walk(program.outputs))
    vectors, keeps_order = _schedule(program, variant)
    shape = LoopShape(target.lanes, max(1, min(vectors, widest // target.lanes)), divides)
    module = ir.Module()
    with worker(module, target, program.flushes) as work:
        builder = work.builder
        rows, columns, tile_rows, tile_columns, column_tiles = (work.next_word() for _ in range(5))
        # If tiles may be merged, each thread runs all of its tiles as one.
        merges_tiles = builder.less(0, work.next_word())
        at_once = builder.select(merges_tiles, builder.sub(work.stop, work.first), word(1))
        sizes = [work.next_word() for _ in range(variant.outer_axes)]
        strides = [[work.next_word() for _ in range(variant.outer_axes + 1)] for _ in accesses]
        # Float arguments are stored in the block itself, before the tensors' addresses.
        numbers = iter([work.next_address() for each in accesses if each.dtype is None])
        bases = [work.next_word(POINTER) if each.dtype else next(numbers) for each in accesses]

        # One row of a value that a later sweep needs again.
        scratch = (
            builder.invoke("malloc", POINTER, builder.times(columns, 4)) if needs_scratch else None
        )

        with builder.loop(work.first, work.stop, at_once) as task:
            row_tile = builder.udiv(task.index, column_tiles)
            column_tile = builder.urem(task.index, column_tiles)
            first_row = builder.mul(row_tile, tile_rows)
            first_column = builder.mul(column_tile, tile_columns)
            count = builder.minimum(
                builder.mul(tile_columns, at_once), builder.sub(columns, first_column)
            )
            with builder.loop(
                first_row, builder.minimum(builder.add(first_row, tile_rows), rows)
            ) as row:
                outer = _unravel(builder, row.index, sizes)
                streams = []
                for access, base, steps in zip(accesses, bases, strides, strict=True):
                    place = [*outer, column_tile if access.sums == "rows" else first_column]
                    # Each tile of rows has its own row of partial column sums.
                    offset = builder.times(row_tile, columns if access.sums == "columns" else 0)
                    for index, step in zip(place, steps, strict=True):
                        offset = builder.add(offset, builder.mul(index, step))
                    streams.append(_stream(builder, access, base, offset, steps[-1]))
                position = builder.add(builder.mul(row.index, columns), first_column)
                span = Span(streams, count, position, scratch)
                Row(builder, program, variant, span, shape).emit()
        if needs_scratch:
            builder.invoke("free", VOID, scratch)
    return Code(module, keeps_order)


def _schedule(program: Program, variant: Variant) -> tuple[int, bool]:
    """How many vectors to unroll, and whether to keep their instructions interleaved.

    Unrolling hides latency until the values no longer fit in registers. Only a division has enough
    latency to need eight. To save registers, LLVM may finish one vector of a long program before it
    starts the next, which runs at little over half the speed.
    """
    nodes = walk(program.outputs)
    if any(n.op in REDUCTIONS for n in nodes) or len(nodes) < 26:
        return 4, False
    holds_a_mask = any(n.op == "where" and not {*n.args[1:]} <= {*n.args[0].args} for n in nodes)
    has_division = any(n.op == "div" for n in nodes)
    if len(nodes) < 56 and has_division and (variant.sums or not holds_a_mask):
        return 8, False
    return 4 if len(nodes) < 400 else 1, not variant.sums


def _unravel(builder: Builder, row: Value, sizes: list[Value]) -> list[Value]:
    """A row's index along each outer axis."""
    inner = []
    for size in reversed(sizes[1:]):
        inner.append(builder.urem(row, size))
        row = builder.udiv(row, size)
    return [row, *reversed(inner)] if sizes else []


def _stream(builder: Builder, access: Access, base: Value, offset: Value, step: Value) -> Stream:
    if access.dtype is None:
        return Stream(base, F64, 0)
    element = ELEMENTS[access.dtype]
    start = builder.offset(base, offset, element)
    return Stream(start, element, step if access.step is None else access.step)
