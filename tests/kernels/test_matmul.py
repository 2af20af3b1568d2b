"""The generated product, against float64."""

import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import nonlin
from nonlin.bench.conditions import using_threads
from nonlin.kernels.cpu import calling
from nonlin.kernels.matmul import Epilogue, addmm, engines, launch
from support.kernels import TARGETS, assembly, needs_kernels, with_lanes
from support.products import generated_products

pytestmark = [needs_kernels, pytest.mark.cpu_only]
LAYOUTS = ("rows", "columns", "gaps", "aliased", "expanded", "strided")


@pytest.fixture(autouse=True)
def generated():
    with generated_products():
        yield


def matrix(rows, columns, layout="rows"):
    return {
        "rows": lambda: torch.randn(rows, columns),
        "columns": lambda: torch.randn(columns, rows).T,
        "gaps": lambda: torch.randn(rows, columns + 5)[:, 2:-3],
        "aliased": lambda: torch.randn(rows, 2048)[:, :columns],
        "expanded": lambda: torch.randn(columns).expand(rows, columns),
        "strided": lambda: torch.randn(rows, columns, 2)[..., 0],
    }[layout]()


def product(a, b, addend=None):
    out = torch.full((len(a), b.shape[1]), torch.nan)
    addmm(out, addend, a, b)
    return out


def assert_right(found, a, b, addend=0):
    """Within a few roundings of the sum of the terms' sizes."""
    error = (found - (a.double() @ b.double() + addend)).abs()
    assert (error <= 1e-6 * (a.abs() @ b.abs() + abs(addend))).all()


@settings(max_examples=150)
@given(
    rows=st.integers(1, 40) | st.sampled_from([1033, 2100]),
    columns=st.integers(1, 300),
    depth=st.integers(1, 9) | st.integers(190, 195) | st.sampled_from([385, 768, 1601]),
    layouts=st.tuples(*[st.sampled_from(LAYOUTS)] * 2),
    addend=st.sampled_from([None, "row", "out"]),
    lanes=st.sampled_from([8, 16]),
    threads=st.sampled_from([1, 2, 3, 5]),
)
def test_any_sizes_and_layouts(rows, columns, depth, layouts, addend, lanes, threads):
    a, b = matrix(rows, depth, layouts[0]), matrix(depth, columns, layouts[1])
    out = matrix(rows, columns, "gaps")
    given = {None: None, "row": torch.randn(columns, 2)[:, 0], "out": out}[addend]
    before, gaps = 0 if given is None else given.double(), out._base[:, [0, 1, -3]].clone()
    with with_lanes(lanes), using_threads(threads):
        addmm(out, given, a, b)
    assert_right(out, a, b, before)
    assert torch.equal(out._base[:, [0, 1, -3]], gaps)


def test_no_number_of_threads_and_no_vector_width_changes_a_bit():
    a, b, bias = matrix(203, 1000), matrix(1000, 411, "columns"), torch.randn(411)
    expected = product(a, b, bias)
    assert_right(expected, a, b, bias)
    for threads in range(1, 65):
        with using_threads(threads), with_lanes(8 if threads % 2 else 16):
            assert torch.equal(product(a, b, bias), expected)
            assert torch.equal(product(a.T.contiguous().T, b.contiguous(), bias), expected)


@pytest.mark.parametrize("depth", [384, 3072, 20_000])
def test_it_is_as_close_to_float64_as_torch(depth):
    a, b = matrix(96, depth), matrix(depth, 128, "columns")
    exact = a.double() @ b.double()
    assert (product(a, b) - exact).norm() <= 1.1 * (a @ b - exact).norm()


def test_what_is_not_finite_stays_in_its_row_and_column():
    a, b = matrix(7, 200), matrix(200, 19)
    a[6, 3], b[199, 18] = torch.inf, torch.nan
    found, expected = product(a, b), a @ b
    assert torch.equal(found.isnan(), expected.isnan())
    assert torch.equal(found.isinf(), expected.isinf())


def test_an_epilogue_flushes_no_subnormal_number_of_the_product():
    a, b, out = torch.full((40, 2), 2.0**-140), torch.full((2, 200), 2.0**120), torch.empty(40, 200)
    addmm(out, None, a, b, Epilogue(nonlin.silu.formula, [out], [out]))
    assert torch.equal(out, nonlin.silu(a @ b))


@pytest.mark.parametrize("lanes", [8, 16])
@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize("shape", [(1, 1), (13, 31), (50, 256), (25, 700)])
def test_an_epilogue_gives_the_bits_of_its_own_kernel(shape, threads, lanes):
    activation = nonlin.get("a = None; c = None; x * sigmoid(a * x) + c")
    a, b, out = matrix(shape[0], 800), matrix(800, shape[1]) / 30, torch.empty(shape)
    vector, up = torch.randn(1, shape[1]), matrix(*shape, "gaps")
    with with_lanes(lanes), using_threads(threads):
        addmm(out, None, a, b, Epilogue(activation.formula.gated(), [out, vector, 0.3, up], [out]))
    assert torch.equal(out, activation.gated(product(a, b), up, vector, 0.3))


@pytest.mark.parametrize("layouts", list(itertools.product(LAYOUTS, repeat=2)))
def test_onednn_takes_any_layouts(layouts):
    a, b, bias = matrix(9, 20, layouts[0]), matrix(20, 33, layouts[1]), torch.randn(33)
    with generated_products("onednn"):
        out = product(a, b, bias)
        assert_right(out, a, b, bias)
        addmm(out, out, a, b)
    assert_right(out, a, 2 * b, bias)


def test_onednn_gets_a_dense_weight():
    overlapping = torch.randn(52).unfold(0, 33, 1)
    for weight in (overlapping, *[matrix(20, 33, layout) for layout in LAYOUTS]):
        dense = engines._dense(weight)
        assert torch.equal(dense, weight) and (dense.is_contiguous() or dense.T.is_contiguous())


@pytest.mark.parametrize("engine", ["generated", "onednn"])
def test_a_weight_that_is_copy_on_write_is_not_copied(engine):
    weight = matrix(8, 8)
    snapshot = weight._lazy_clone()
    with generated_products(engine):
        product(snapshot[1:], snapshot.T)
    assert torch._C._is_cow_tensor(snapshot)


def test_operands_that_do_not_fit_are_refused():
    out, a, b = matrix(4, 5), matrix(4, 3), matrix(3, 5)
    for wrong in [(out[:3], None, a, b), (out, None, a, b[:2]), (out, torch.ones(4), a, b)]:
        with pytest.raises(RuntimeError, match="does not fit"):
            addmm(*wrong)


@pytest.mark.parametrize(("name", "register"), [("avx512", "zmm"), ("avx2", "ymm")])
def test_the_sums_stay_in_registers(name, register):
    layouts = list(itertools.product(("rows", "columns", "aliased"), ("rows", "columns")))
    try:
        listings = assembly(
            TARGETS[name], lambda: [product(matrix(9, 9, a), matrix(9, 9, b)) for a, b in layouts]
        )
    finally:
        calling.compiled.cache_clear()
        launch._plan.cache_clear()
    assert len(listings) == len(layouts)
    for listing in listings:
        loop = max(listing.split("\n.LBB"), key=lambda block: block.count("vfmadd"))
        assert register in loop and "(%rsp)" not in loop and "(%rbp)" not in loop


@pytest.mark.skipif(sys.platform == "win32", reason="It needs mprotect.")
def test_no_access_reaches_a_guard_page():
    script = Path(__file__).with_name("guarded_matmul.py")
    run = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "products stayed in bounds" in run.stdout
