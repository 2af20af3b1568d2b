"""The sparse kernels against dense products in float64."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nonlin.bench.conditions import using_threads
from nonlin.kernels import sparse
from nonlin.kernels.cpu import calling
from support.kernels import TARGETS, assembly, needs_kernels, with_lanes

pytestmark = [needs_kernels, pytest.mark.cpu_only]


def operands(tokens, units, features, high=1.0):
    matrix = torch.randn(tokens, units)
    pattern, values = sparse.find(matrix, -1e9, high, 1.0)
    return matrix, pattern, values, torch.randn(tokens, features), torch.randn(units, features)


def products(pattern, values, rows, weight, transposed):
    weight = weight.T.contiguous().T if transposed else weight
    return (
        sparse.per_token(pattern, values, weight, rows[0]),
        sparse.at_entries(pattern, rows, weight)[: pattern.entries],
        sparse.per_unit(pattern, values, rows, transposed),
    )


def assert_right(tokens, units, features, high, transposed):
    matrix, pattern, values, rows, weight = operands(tokens, units, features, high)
    places = pattern.positions[: pattern.entries].long()
    assert torch.equal(places.sort().values, (matrix > high).flatten().nonzero()[:, 0])
    dense, a, w = (each.double() for each in (matrix * (matrix > high), rows, weight))
    expected = dense @ w + a[0], (a @ w.T).flatten()[places], dense.T @ a
    found = products(pattern, values, rows, weight, transposed)
    torch.testing.assert_close([each.double() for each in found], list(expected), atol=3e-4, rtol=0)


@settings(max_examples=60)
@given(
    st.integers(1, 70),
    st.integers(1, 70) | st.sampled_from([511, 512, 513, 1100]),
    st.integers(1, 20) | st.sampled_from([63, 64, 65, 128, 200]),
    st.sampled_from([-9.0, 1.0, 2.5, 9.0]),
    st.booleans(),
)
def test_any_shape_and_density(tokens, units, features, high, transposed):
    assert_right(tokens, units, features, high, transposed)


@pytest.mark.parametrize("lanes", [4, 16])
@pytest.mark.parametrize("transposed", [False, True])
def test_other_vector_widths(lanes, transposed):
    with with_lanes(lanes):
        assert_right(9, 603, 147, 1.0, transposed)


@pytest.mark.parametrize(("name", "mark"), [("avx512", "zmm"), ("neon", "fmla")])
def test_other_processors_get_vector_code(name, mark):
    _, pattern, *others = operands(4, 8, 8)
    try:
        listings = assembly(TARGETS[name], lambda: products(pattern, *others, transposed=True))
        assert len(listings) == 3 and all(mark in listing for listing in listings)
        assert assembly(TARGETS[name], lambda: sparse.find(torch.ones(2, 2), 0.0, 0.0, 1.0))
    finally:
        calling.compiled.cache_clear()


def test_threads_change_no_bit():
    def run(threads):
        torch.manual_seed(0)
        with using_threads(threads):
            _, pattern, *others = operands(201, 1100, 150)
            return [pattern.positions, *products(pattern, *others, transposed=True)]

    for threads in (2, 7):
        torch.testing.assert_close(run(threads), run(1), rtol=0, atol=0)


@pytest.mark.parametrize("repeats", [1, 16])
def test_the_range_has_both_its_ends_and_nothing_that_is_not_finite(repeats):
    row = torch.tensor([-5, 0, -0.0, 1e-45, torch.nan, torch.inf, -torch.inf, -5.000001])
    matrix = row.repeat(1, repeats)
    pattern, values = sparse.find(matrix, -5.0, 0.0, 1.0)
    expected = row[3:].repeat(repeats)
    torch.testing.assert_close(values[: pattern.entries], expected, rtol=0, atol=0, equal_nan=True)
    assert sparse.sampled_density(matrix, -5.0, 0.0) == 5 / 8
    assert sparse.find(matrix, -5.0, 0.0, 0.6) is None


def test_operands_that_do_not_fit_are_refused():
    _, pattern, values, _, weight = operands(4, 8, 8)
    for wrong in (weight[:7], weight.half()):
        with pytest.raises(RuntimeError, match="sparse product expected"):
            sparse.per_token(pattern, values, wrong)


@pytest.mark.skipif(sys.platform == "win32", reason="It needs mprotect.")
def test_no_access_reaches_a_guard_page():
    script = Path(__file__).with_name("guarded_sparse.py")
    run = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "calls stayed in bounds" in run.stdout
