"""Calling a product, and binding a formula's kernel to it as the epilogue."""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nonlin.formula import Formula
from nonlin.kernels.cpu import allocator, binding
from nonlin.kernels.cpu.calling import compiled, target
from nonlin.kernels.cpu.memory import address_to_read
from nonlin.kernels.cpu.target import Target
from nonlin.kernels.launcher import cached, launch_into
from nonlin.kernels.layout import Access, Layout, Strides, Tiling, Variant, operand_strides
from nonlin.kernels.matmul import engines
from nonlin.kernels.matmul.blocking import LINE, TILE_ROWS, blocking, column_unit
from nonlin.kernels.operands import Numbers, Tensors, kinds_of, split

# Rows that are a multiple of this many elements apart compete for the same cache sets.
_CACHE_PERIOD = 1024


class Epilogue(NamedTuple):
    """A formula of values that broadcast to the product. The product may be input and output."""

    formula: Formula
    values: Sequence[Any]
    outputs: Tensors


def addmm(
    out: Tensor, addend: Tensor | None, a: Tensor, b: Tensor, epilogue: Epilogue | None = None
) -> None:
    """out = addend + a @ b, and then the epilogue. The addend is a row, or `out` itself.

    The caller must have checked that kernels may access the tensors. `out` has contiguous rows.
    """
    is_float32 = out.dtype is torch.float32 and out.is_cpu
    engine = engines.engine_for(a.shape[0], b.shape[0], b.shape[1]) if is_float32 else None
    if engine == "generated":
        _generated(out, addend, a, b, epilogue)
        return
    if engine == "onednn":
        engines.with_onednn(out, addend, a, b)
    elif addend is None:
        torch.mm(a, b, out=out)
    else:
        torch.addmm(addend, a, b, out=out)
    if epilogue is not None:
        launch_into(*epilogue)


def _generated(
    out: Tensor, addend: Tensor | None, a: Tensor, b: Tensor, epilogue: Epilogue | None
) -> None:
    a, b = (each if 1 in each.stride() else each.contiguous() for each in (a, b))
    if addend is not None and addend is not out:
        addend = addend.contiguous()
    kinds = [None if each is None else (each.shape, each.stride()) for each in (out, addend, a, b)]
    entry, geometry, allocate, panel_columns = _plan(target(), torch.get_num_threads(), *kinds)
    # These two have to outlive the call.
    scratch = allocate()
    _block, words = (b"", [0, 0, 0]) if epilogue is None else _bind(epilogue, out, panel_columns)
    addresses = [0 if each is None else address_to_read(each) for each in (a, b, addend)]
    words = [scratch.data_ptr(), out.data_ptr(), *addresses, *words]
    entry(geometry + struct.pack(f"{len(words)}q", *words))


type _Kind = tuple[tuple[int, ...], Strides]


@functools.lru_cache(maxsize=512)
def _plan(
    processor: Target, threads: int, out: _Kind, addend: _Kind | None, a: _Kind, b: _Kind
) -> tuple[Callable[[bytes], None], bytes, Callable[[], Tensor], int]:
    """The kernel, its fixed arguments, the allocator of its scratch, and its panel width."""
    (rows, depth), columns = a[0], b[0][1]
    is_addend = addend is None or addend == out or addend[0] == (columns,)
    if (out[0], b[0][0]) != ((rows, columns), depth) or out[1][1] != 1 or not is_addend:
        raise RuntimeError(f"A product of {a[0]} and {b[0]} does not fit in {out} and {addend}.")
    a_transposed, b_transposed = a[1][1] != 1, b[1][1] != 1
    packs_a = a_transposed or a[1][0] % _CACHE_PERIOD == 0
    cut = blocking(rows, columns, depth, packs_a, processor.lanes, threads)
    scratch_size = cut.panel_columns * cut.panel_depth + packs_a * cut.block_rows * (
        cut.panel_depth + LINE
    )
    strides = (
        scratch_size,
        out[1][0],
        a[1][a_transposed],
        b[1][b_transposed],
        (addend == out) * out[1][0],
    )
    words = cut.tasks, cut.tasks > 1, rows, columns, depth, *cut[1:], *strides
    variant = {"packs_a": packs_a, "a_transposed": a_transposed, "b_transposed": b_transposed}
    return (
        compiled("kernels.matmul.kernel:product", processor, **variant),
        struct.pack(f"{len(words)}q", *words),
        allocator((cut.tasks * scratch_size,), (1,), torch.float32, torch.device("cpu")),
        cut.panel_columns,
    )


def _bind(epilogue: Epilogue, out: Tensor, panel_columns: int) -> tuple[bytes, list[int]]:
    """The epilogue's packed arguments, and the product's arguments for calling and prefetching."""
    formula, values, outputs = epilogue
    operands = [*values, *outputs]

    def make() -> tuple[int, Callable[[Tensors, Numbers], bytes]]:
        strides = tuple([operand_strides(out.shape, each) for each in operands])
        dtypes = [getattr(each, "dtype", None) for each in operands]
        accesses = tuple(map(Access.of, dtypes, strides))
        variant = Variant(out.dtype, accesses[: len(values)], accesses[len(values) :], 1)
        layout, tiling = Layout(tuple(out.shape), strides), Tiling(TILE_ROWS, panel_columns)
        return binding.bind_tasks(formula, variant, layout, tiling, column_unit(target().lanes))

    work, pack = cached(formula, (Epilogue, out.shape, panel_columns, kinds_of(operands)), make)
    tensors, numbers = split(operands)
    block = pack(tensors, numbers)
    others = [each for each in tensors if each is not out and each.shape == out.shape]
    grids = [word for each in others for word in (each.data_ptr(), each.stride(0))]
    return block, [work, binding.address_of(block), len(others), *grids]
