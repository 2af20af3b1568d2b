"""Kernels stay inside their tensors, and go away with their formulas."""

import gc
import os
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch

import nonlin
from support.formulas import value_and_gradients
from support.kernels import needs_kernels

pytestmark = needs_kernels


@pytest.mark.skipif(sys.platform == "win32", reason="It needs mprotect.")
def test_no_access_reaches_a_guard_page():
    script = Path(__file__).with_name("guarded.py")
    run = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "layouts stayed in bounds" in run.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="It relies on how Linux places mappings.")
def test_a_kernel_loads_when_the_free_pages_lie_far_apart():
    program = """
import mmap, torch, nonlin
from nonlin.kernels.cpu import jit

add = jit.llvm.ExecutionEngine.add_object_file

def add_with_one_near_page(engine, code):
    gulf = mmap.mmap(-1, 2**33, mmap.MAP_PRIVATE, prot=0)
    # These fill every gap on the near side of the gulf.
    pages = [mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE) for _ in range(200_000)]
    pages[0].close()
    add(engine, code)
    engine.held = pages, gulf

jit.llvm.ExecutionEngine.add_object_file = add_with_one_near_page
print(f"{nonlin.silu(torch.ones(99))[0]:.4f}")
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.stdout.strip() == "0.7311", run.stderr


def use_once(number):
    activation = nonlin.activation(lambda x: x * number + x.abs())
    for dtype in (torch.float32, torch.float64):
        assert value_and_gradients(activation, torch.ones(3, dtype=dtype))[1][0] == number + 1
    return weakref.ref(activation.formula)


def test_a_dropped_formula_is_freed():
    formula = use_once(12_345)
    gc.collect()
    assert formula() is None


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_memory_stays_flat_over_formulas_made_and_dropped():
    def resident_after(numbers):
        for number in numbers:
            use_once(number)
            gc.collect(1)
        gc.collect()
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    before = resident_after(range(1000, 1020))
    # A formula that was kept would hold two kernels of 50 KB each.
    assert resident_after(range(2000, 2080)) - before < 80 * 40_000
