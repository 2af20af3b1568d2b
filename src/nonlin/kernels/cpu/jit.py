"""From an LLVM module to a function that Python can call."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import llvmlite.binding as llvm
from llvmlite import ir

from nonlin.kernels.cpu.target import Target, parallel_for_address

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
llvm.add_symbol("torch_parallel_for", parallel_for_address())

# A child that is forked while LLVM is running would inherit locks that are never released.
_LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_LOCK.acquire,
        after_in_parent=_LOCK.release,
        after_in_child=_LOCK._at_fork_reinit,  # type: ignore[attr-defined]
    )

_MACHINES: dict[Target, llvm.TargetMachine] = {}


class Code(NamedTuple):
    module: ir.Module
    # Whether to keep the order of instructions, even if another order needs fewer registers.
    keeps_order: bool = False


def load(code: Code, target: Target) -> Callable[[bytes], None]:
    """Compile the module and return its `entry`, which takes the packed arguments.

    The machine code is freed with the returned function. Its attribute `work` is the address of the
    function that runs a range of tasks.
    """
    # The loader needs a writable page for the addresses of external functions, but does not ask
    # the memory manager to reserve one unless the module has writable data.
    ir.GlobalVariable(code.module, ir.IntType(64), "writable").initializer = ir.IntType(64)(1)
    with _LOCK:
        with _parsed(code, target) as (parsed, machine):
            compiled = machine.emit_object(parsed)
        # An engine that only loads finished code is a fifteenth the size of one that compiles.
        # llvmlite's memory manager keeps code and constants together. LLVM's own may put them
        # more than 2 GiB apart, and then aborts.
        empty = llvm.parse_assembly("")
        engine = llvm.create_mcjit_compiler(empty, _new_machine(target), use_lmm=True)
        engine.add_object_file(llvm.ObjectFileRef.from_data(compiled))
        engine.finalize_object()
        # Without declared argument types, ctypes passes bytes as a pointer in half the time.
        entry = ctypes.CFUNCTYPE(None)(engine.get_function_address("entry"))
        entry.work = engine.get_function_address("work")  # type: ignore[attr-defined]
    weakref.finalize(entry, _free, engine).atexit = False
    return entry


def assembly(code: Code, target: Target) -> str:
    """The module's assembly listing for any target."""
    with _LOCK, _parsed(code, target) as (parsed, machine):
        return machine.emit_assembly(parsed)


def _free(engine: llvm.ExecutionEngine) -> None:
    with _LOCK:
        engine.close()


@contextmanager
def _parsed(code: Code, target: Target) -> Iterator[tuple[Any, Any]]:
    if target not in _MACHINES:
        _MACHINES[target] = _new_machine(target)
    module, machine = code.module, _MACHINES[target]
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    # A context keeps each constant that it has seen, so every kernel gets its own.
    with llvm.create_context() as context, llvm.parse_assembly(str(module), context) as parsed:
        parsed.verify()
        # The option is process-wide and Numba shares it, so it is reset to its default.
        llvm.set_option("nonlin", f"-misched-regpressure={not code.keeps_order}")
        try:
            yield parsed, machine
        finally:
            llvm.set_option("nonlin", "-misched-regpressure=True")


def _new_machine(target: Target) -> llvm.TargetMachine:
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc="pic", codemodel="small", jit=True
    )
