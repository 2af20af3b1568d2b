"""A script: run kernels on tensors that touch unreadable pages, so that a stray access is fatal."""

import ctypes
import itertools
import mmap

import torch

import nonlin

PAGE = mmap.PAGESIZE


def fenced(size=256 * PAGE):
    """Bytes with an unreadable page on either side."""
    whole = torch.frombuffer(mmap.mmap(-1, size + 2 * PAGE), dtype=torch.uint8)
    for address in (whole.data_ptr(), whole.data_ptr() + PAGE + size):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), ctypes.c_size_t(PAGE), 0) == 0
    return whole[PAGE:-PAGE]


def against(memory, dtype, shape, strides, at_end):
    """Twos, with the first or the last of them beside a fence."""
    elements = memory.view(dtype)
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    part = elements[-span:] if at_end else elements[:span]
    return part.fill_(2).as_strided(shape, strides)


def layouts():
    for length, step in itertools.product([*range(1, 70), 127, 128, 129, 8193, 40_001], (1, 2, 3)):
        yield (length,), (step,), (length,)
    for rows, columns in itertools.product((3, 70), (2, 13, 64, 65)):
        yield (rows, columns), (columns + 1, 1), (columns,)
        yield (rows, columns), (2 * columns, 2), (rows, 1)


def main():
    activation = nonlin.get("a = None; a * x * x")
    memories, count = [fenced() for _ in range(3)], 0
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    for dtype, at_end, (shape, strides, own) in itertools.product(dtypes, (False, True), layouts()):
        x, grad_output = (against(each, dtype, shape, strides, at_end) for each in memories[:2])
        a = against(memories[2], dtype, own, (1,) * len(own), at_end)
        leaves = [x.detach().requires_grad_(), a.detach().requires_grad_()]
        slope, _ = torch.autograd.grad(activation(*leaves), leaves, grad_output)
        assert slope.eq(16).all()
        assert activation(x, 2.0, inplace=True).eq(8).all()
        count += 1
    print(count, "layouts stayed in bounds")


if __name__ == "__main__":
    main()
