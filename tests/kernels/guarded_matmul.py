"""A script: run the generated product with each of its tensors against an unreadable page."""

import dataclasses
import itertools

import torch
from guarded import against, fenced

import nonlin
from nonlin.kernels.cpu import binding
from nonlin.kernels.matmul import Epilogue, launch

MEMORIES, SCRATCH = [fenced() for _ in range(5)], fenced(2**26).view(torch.float32)
HOST, count = binding.host(), 0
formula = nonlin.get("x * x").formula.gated()
launch.allocator = lambda shape, *_: lambda: SCRATCH[-shape[0] :] if at_end else SCRATCH[: shape[0]]

shapes = itertools.product((1, 5, 6, 13, 67), (1, 7, 16, 33, 64, 203), (1, 7, 193, 800))
threads = itertools.cycle([1, 2, 3, 8, 17, 64, 1])
for (rows, columns, depth), at_end, lanes in itertools.product(shapes, (False, True), (8, 16)):
    binding.host = lambda lanes=lanes: dataclasses.replace(HOST, lanes=lanes)
    torch.set_num_threads(next(threads))
    for of_a, of_b in itertools.product(
        [(depth, 1), (1, rows), (1024, 1)], [(columns, 1), (1, depth)]
    ):
        layouts = [((rows, depth), of_a), ((depth, columns), of_b), ((columns,), (1,))]
        layouts += [((rows, columns), (columns, 1))] * 2
        a, b, bias, out, up = (
            against(memory, torch.float32, *layout, at_end)
            for memory, layout in zip(MEMORIES, layouts, strict=True)
        )
        launch._generated(out, bias, a, b, Epilogue(formula, [out, up], [out]))
        assert out.eq(2 * (4 * depth + 2) ** 2).all()
        count += 1
print(count, "products stayed in bounds")
