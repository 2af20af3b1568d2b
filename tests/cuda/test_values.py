"""What the GPU's kernels compute for each element, against the references."""

import math

import pytest
import torch

import nonlin
from nonlin.activations.accuracy import Contract, bit_patterns, without
from support.catalogue import DEFAULT_CASES, gradient

pytestmark = pytest.mark.usefixtures("through_triton")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("case", DEFAULT_CASES, ids=str)
def test_a_sample_of_every_magnitude_keeps_the_contract(case, dtype):
    patterns = 2 ** (8 * dtype.itemsize)
    magnitudes = bit_patterns(dtype, 0, patterns, patterns // 1021)
    grid = torch.linspace(-20, 20, 1001, dtype=dtype)
    x = without(torch.cat([magnitudes.to(grid.device), grid]), case.kinks)
    value, first, second = case.exact(x)
    assert Contract("value", x, value, first).worst_error(case(x)).share <= 1
    assert Contract("derivative", x, first, second).worst_error(gradient(case, x)).share <= 1
    assert case(torch.full((8,), math.nan, dtype=dtype)).isnan().all()


@pytest.mark.parametrize("name", ["floor", "round", "neg", "abs", "sqrt", "reciprocal"])
def test_exact_operations_give_torchs_bits(name):
    function = getattr(torch, name)
    sizes = [0, 1e-45, 1e-39, 0.49999997, 0.5, 1.5, 2.5, 3, 2**23 - 0.5, 2**23 + 1, 3e38, math.inf]
    x = torch.tensor([*sizes, *[-float(size) for size in sizes], math.nan])
    found, expected = nonlin.activation(lambda x: function(x))(x), function(x.double()).float()
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(found.nan_to_num().signbit(), expected.nan_to_num().signbit())


@pytest.mark.parametrize("number", [-0.0, 1e-42, 1e50, -math.inf, math.nan])
def test_odd_constants(number):
    x = torch.tensor([-1.0, 1.0])
    found = nonlin.activation(lambda x: torch.where(x > 0, number, x))(x)
    expected = torch.tensor([-1.0, number], dtype=torch.float64).float()
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert found[1].isnan() or found[1].signbit() == expected[1].signbit()


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_a_huge_angle_is_right_and_leaves_its_neighbours_alone(name):
    ours, x = nonlin.get(f"{name}(x)"), torch.linspace(-9, 9, 101)
    with_huge = torch.cat([x, torch.tensor([1e6, -3e20, 3e38])])
    found = ours(with_huge)
    torch.testing.assert_close(found, getattr(torch, name)(with_huge.double()).float())
    assert torch.equal(found[:101], ours(x))
