"""One source gives vector code for AVX-512, AVX2 and NEON, with the same results."""

import re

import pytest
import torch

from support.formulas import value_and_gradients
from support.kernels import TARGETS, assembly, needs_kernels, uncompiled, with_lanes

pytestmark = needs_kernels

# Between them these use every expansion.
WITHOUT_LIBRARY = [
    "gelu(x) + mish(x) + elu(x) + tanh(x) + softplus(x) + floor(x) * round(x)",
    "asinh(x) + atan(x) + erf(x) + sinh(x) + log(abs(x)) + abs(x)**1.3",
]
PERIODIC = "sin(x) * cos(x) + sigmoid(x)"

VECTOR_FMA = {"avx512": r"vfn?madd\d+ps.*zmm", "avx2": r"vfn?madd\d+ps.*ymm", "neon": r"fmla.*\.4s"}
SCALAR_ARITHMETIC = r"\bv(fn?m(add|sub)\d+|mul|add|div)ss\b|\bf(madd|mul|add|div)\ts\d"


def calls(listing):
    return set(re.findall(r"^\t(?:callq?|bl)\t(\*?%?\w+)", listing, re.MULTILINE))


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize(
    ("text", "dtype", "library"),
    [
        (WITHOUT_LIBRARY[0], torch.bfloat16, set()),
        (WITHOUT_LIBRARY[1], torch.float32, set()),
        # The C library serves only huge arguments, in a loop of its own.
        (PERIODIC, torch.float16, {"sinf", "cosf"}),
    ],
)
def test_the_code_is_vector_code(name, text, dtype, library):
    x = torch.ones(100, dtype=dtype)
    listings = assembly(TARGETS[name], lambda: value_and_gradients(uncompiled(text), x))
    assert len(listings) == 2
    for listing in listings:
        assert len(re.findall(VECTOR_FMA[name], listing)) > 10
        assert not re.search(SCALAR_ARITHMETIC, listing)
        assert (
            calls(listing) - {"torch_parallel_for", "work", "unflushed_work", "memcpy"} == library
        )


@pytest.mark.parametrize(
    ("text", "dtype"),
    [*((text, torch.float32) for text in (*WITHOUT_LIBRARY, PERIODIC)), (PERIODIC, torch.bfloat16)],
)
def test_every_width_gives_the_same_bits(text, dtype):
    generator = torch.Generator().manual_seed(0)
    anything = (
        torch.randint(-(2**31), 2**31, (5001,), generator=generator).int().view(torch.float32)
    )
    x = torch.cat([anything, 4 * torch.randn(5000, generator=generator)]).to(dtype)
    results = []
    for lanes in (16, 8, 4):
        with with_lanes(lanes):
            results.append(value_and_gradients(uncompiled(text), x))
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0, equal_nan=True)
