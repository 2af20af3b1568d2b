"""A kernel's integer arguments, and the indices, masks and pointers of a block's elements.

Every index except the lane within a block has 64 bits. Sizes and strides are passed divided by the
block's `unit` and multiplied again in the kernel, so that Triton knows that accesses are aligned.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from nonlin.kernels.cuda.blocks import BlockShape
from nonlin.kernels.cuda.text import Text
from nonlin.kernels.layout import Layout, Tiling, Variant


def geometry(variant: Variant, block: BlockShape, layout: Layout, tiling: Tiling) -> dict[str, int]:
    """The kernel's integer arguments, after its operands. One kernel always has the same names."""
    numbers = {"column_units": layout.columns // block.unit}
    if not block.is_flat:
        column_tiles = tiling.counts(layout)[1]
        numbers |= {"rows": layout.rows, "tile_rows": tiling.rows, "column_tiles": column_tiles}
    numbers |= {f"size{axis}": layout.sizes[axis] for axis in range(1, variant.outer_axes)}
    for index, access in enumerate((*variant.inputs, *variant.outputs)):
        *outer, step = layout.strides[index]
        if access.dtype is not None and access.sums != "columns":
            unit = block.unit if access.step == 1 else 1
            numbers |= {f"stride{index}_{axis}": each // unit for axis, each in enumerate(outer)}
        if access.step is None:
            numbers[f"step{index}"] = step
    return numbers


class Addressing:
    """Writes the lines that find a program's tile, then its rows, then their columns."""

    def __init__(self, text: Text, variant: Variant, block: BlockShape) -> None:
        self.text, self.block, self.outer_axes = text, block, variant.outer_axes
        self.accesses = (*variant.inputs, *variant.outputs)
        # A block of one row needs no mask for it, and its row is a scalar.
        self.is_tall = block.rows > 1
        self.row_mask = "has_row" if self.is_tall else None

    def find_tile(self) -> None:
        self.text.add("task = tl.program_id(0)", f"columns = column_units * {self.block.unit}")
        if self.block.is_flat:
            self.text.add("column_tile = task.to(tl.int64)")
        else:
            self.text.add(
                "row_tile = (task // column_tiles.to(tl.int32)).to(tl.int64)",
                "column_tile = task - row_tile * column_tiles",
                "first_row = row_tile * tile_rows",
            )
        self.text.add(f"lane = tl.arange(0, {self.block.columns})[None, :]")
        if self.block.pieces == 1:
            self._find_piece(0)

    @contextmanager
    def each_block_of_rows(self, is_stacked: bool) -> Iterator[None]:
        if not is_stacked:
            self._find_rows("first_row")
            yield
            return
        last = "tl.minimum(first_row + tile_rows, rows)"
        with self.text.under(f"for top in range(first_row, {last}, {self.block.rows})"):
            self._find_rows("top")
            yield

    def _find_rows(self, top: str) -> None:
        if self.is_tall:
            below = f"tl.arange(0, {self.block.rows})[:, None]"
            self.text.add(f"row = {top} + {below}", "has_row = row < rows")
        elif not self.block.is_flat:
            self.text.add(f"row = {top}")
        rest = "row"
        for axis in range(self.outer_axes - 1, 0, -1):
            self.text.add(f"index{axis} = {rest} % size{axis}")
            rest = self.text.named(f"{rest} // size{axis}")
        if not self.block.is_flat:
            self.text.add(f"index0 = {rest}")

    def blocks_of_columns(self) -> Iterator[int]:
        """Yield the index of each piece of the tile, or 0 once for the body of a loop over them."""
        pieces, columns = self.block.pieces, self.block.columns
        if not pieces:
            with self.text.under(f"for left in range(0, columns, {columns})"):
                self._find_width()
                yield 0
        for piece in range(pieces):
            self._find_piece(piece)
            yield piece

    def _find_piece(self, piece: int) -> None:
        self.text.add(f"left = column_tile * {self.block.columns} + {piece * self.block.columns}")
        self._find_width()

    def _find_width(self) -> None:
        self.text.add(f"width = tl.minimum(columns - left, {self.block.columns}).to(tl.int32)")

    @property
    def mask(self) -> str:
        return "(lane < width) & has_row" if self.is_tall else "lane < width"

    @property
    def position(self) -> str:
        """The low 32 bits of each element's flat index."""
        return f"({'' if self.block.is_flat else 'row * columns + '}left + lane).to(tl.int32)"

    def pointer(self, index: int) -> str:
        """Pointers to an operand's elements in the block, or one for each row if its step is 0."""
        access = self.accesses[index]
        if access.sums == "columns":
            return f"operand{index} + row_tile * columns + left + lane"
        unit = f" * {self.block.unit}" if access.step == 1 else ""
        terms = [f"index{axis} * stride{index}_{axis}{unit}" for axis in range(self.outer_axes)]
        if self.is_tall and not terms:
            terms.append("row * 0")  # The pointers must have the shape of their mask.
        if access.sums == "rows":
            terms.append("column_tile")
        elif access.step != 0:
            terms += [f"{each} * {access.step or f'step{index}'}" for each in ("left", "lane")]
        return " + ".join([f"operand{index}", *terms])

    def masked(self, statements: Sequence[str]) -> None:
        """Write loads or stores, each of which has a `{mask}` placeholder."""
        if not statements:
            return
        guarded = [each.format(mask=self.mask) for each in statements]
        if not self.block.is_flat or self.block.unit > 1:
            self.text.add(*guarded)
            return
        # A mask that may end anywhere prevents vectorised access, so only the last block has one.
        with self.text.under(f"if width == {self.block.columns}"):
            self.text.add(*[each.format(mask=None) for each in statements])
        with self.text.under("else"):
            self.text.add(*guarded)
