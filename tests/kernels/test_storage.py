"""Reading and rounding 16-bit numbers."""

import pytest
import torch

import nonlin
from support.kernels import needs_kernels

pytestmark = [needs_kernels, pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])]

# Of a 16-bit x and a float32 scalar a, this is a rounded to 16 bits.
choose = nonlin.get("a = None; where(x > 0, a, x)")


def every_number(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)


def rounded(numbers, dtype):
    """The kernel rounds a gradient to the dtype of its variable."""
    x = torch.ones(numbers.shape, dtype=dtype, requires_grad=True)
    y = nonlin.get("a = None; x + a")(x, torch.zeros(1))
    return torch.autograd.grad(y, x, numbers)[0]


def assert_same_bits(found, expected):
    assert torch.equal(found.isnan(), expected.isnan())
    found, expected = (each.nan_to_num(0, torch.inf, -torch.inf) for each in (found, expected))
    assert torch.equal(found.view(torch.int16), expected.view(torch.int16))


def test_every_number_passes_through(dtype):
    assert_same_bits(nonlin.identity(every_number(dtype)), every_number(dtype))


def test_rounding_is_torchs_at_and_beside_every_tie(dtype):
    numbers = every_number(dtype).double()
    largest = torch.finfo(dtype).max
    overflow = (largest + 2.0 ** torch.tensor(largest).double().log2().ceil()) / 2
    ties = torch.cat([(numbers[1:] + numbers[:-1]) / 2, torch.stack([overflow, -overflow])]).float()
    near = torch.cat([(ties.view(torch.int32) + ulps).view(torch.float32) for ulps in (-1, 0, 1)])
    assert_same_bits(rounded(near, dtype), near.to(dtype))


def test_no_payload_turns_nan_into_a_number(dtype):
    payloads = [0x7F80_0001, 0x7F80_8000, 0x7FBF_FFFF, 0x7FFF_8000, 0x7FFF_FFFF]
    patterns = torch.tensor([*payloads, *(each - 2**31 for each in payloads)], dtype=torch.int32)
    nans = patterns.view(torch.float32)
    assert rounded(nans, dtype).isnan().all()
    for nan in nans:
        assert choose(torch.ones(70, dtype=dtype), nan).isnan().all()


def test_a_product_is_rounded_once(dtype):
    x = every_number(dtype)
    x = x[~(x.abs() < 1e-30)]  # Below that, a kernel may flush.
    assert_same_bits(nonlin.get("1.1 * x")(x), (1.1 * x.float()).to(dtype))
