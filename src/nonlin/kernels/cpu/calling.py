"""Compiling and calling the kernels that are not generated from a formula, such as matmul."""

import functools
import pkgutil
import struct
from collections.abc import Callable

from torch import Tensor

from nonlin.kernels.cpu import binding
from nonlin.kernels.cpu.target import Target


def target() -> Target:
    found = binding.host()
    assert found is not None
    return found


def call(kernel: str, tasks: int, *arguments: Tensor | int | float, **variant: bool) -> None:
    """Run `tasks` tasks on torch's threads. The kernel reads the arguments in the given order.

    `kernel` is the "module:function" inside nonlin that builds the kernel. It is passed by name so
    that its module, which imports llvmlite, loads only at the first call.
    """
    kinds = "".join("d" if type(each) is float else "q" for each in arguments)
    words = [each.data_ptr() if isinstance(each, Tensor) else each for each in arguments]
    compiled(kernel, target(), **variant)(struct.pack(f"qq{kinds}", tasks, tasks > 1, *words))


@functools.cache
def compiled(kernel: str, target: Target, **variant: bool) -> Callable[[bytes], None]:
    # Imported at first use, since llvmlite is slow to load.
    from llvmlite import ir

    from nonlin.kernels.cpu import jit, tasks

    module = ir.Module()
    with tasks.worker(module, target, flushes=False) as work:
        pkgutil.resolve_name(f"nonlin.{kernel}")(work, target.lanes, **variant)
    return jit.load(jit.Code(module), target)
