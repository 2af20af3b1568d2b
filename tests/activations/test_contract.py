"""The accuracy contract, for every function of the catalogue."""

import functools
import math

import pytest
import torch

import nonlin
from nonlin.activations.accuracy import DTYPES, Contract, sample_inputs, ulp, without
from support.catalogue import CASES, DEFAULT_CASES, gradient

every_case = pytest.mark.parametrize("case", CASES, ids=str)
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
cached_inputs = functools.cache(sample_inputs)


def neighbours(points, dtype, reach):
    """Each point, rounded to `dtype`, and the numbers up to `reach` ulp from it."""
    centres = torch.tensor(points, dtype=dtype).double().unsqueeze(1)
    return (centres + ulp(centres, dtype) * torch.arange(-reach, reach + 1)).flatten().to(dtype)


def zeros(case):
    """Where the value or the derivative changes sign or touches zero, to a float32 ulp."""
    grid = torch.linspace(-12, 12, 481, dtype=torch.float64) + 0.013
    found = []
    for order in (0, 1):
        size = case.exact(grid)[order].abs()
        dips = grid[1:-1][(size[1:-1] < size[:-2]) & (size[1:-1] < size[2:])].unsqueeze(1)
        for radius in (5e-2, 5e-4, 5e-6):
            around = dips + torch.linspace(-radius, radius, 201, dtype=torch.float64)
            dips = around.gather(1, case.exact(around)[order].abs().argmin(1, keepdim=True))
        found += dips.flatten().tolist()
    return found


def inputs(case, dtype):
    x = cached_inputs(dtype).to(torch.get_default_device())
    if dtype == torch.float32:
        largest = torch.finfo(dtype).max
        points = [0, *case.kinks, *zeros(case)]
        distances = torch.logspace(-6, 0, 300)
        approaches = torch.tensor(points).unsqueeze(1) + torch.cat([distances, -distances])
        underflows = torch.linspace(-210, 210, 20_001)
        ends = torch.tensor([-largest, largest])
        x = torch.cat([x, neighbours(points, dtype, 4096), approaches.flatten(), underflows, ends])
    return without(x, case.kinks)


def test_every_function_has_a_case():
    assert sorted(case.name for case in DEFAULT_CASES) == sorted(nonlin.names())


@every_dtype
@every_case
def test_error_is_within_the_bound(case, dtype):
    x = inputs(case, dtype)
    value, first, second = case.exact(x)
    of_derivative = Contract("derivative", x, first, second)
    errors = {
        "value": Contract("value", x, value, first).worst_error(case(x)),
        "derivative": of_derivative.worst_error(case.derivative(x)),
        "backward": of_derivative.worst_error(gradient(case, x)),
    }
    broken = {name: error for name, error in errors.items() if error.share > 1}
    assert not broken, broken


@every_case
def test_float64_keeps_its_accuracy_in_the_tails(case):
    sizes = torch.logspace(-30, 30, 601, dtype=torch.float64) * 1.01
    x = torch.cat([sizes, -sizes, torch.linspace(-700, 700, 4000, dtype=torch.float64)])
    value, first, second = case.exact(x)
    for found, exact, slope in [
        (case(x), value, first),
        (case.derivative(x), first, second),
        (gradient(case, x), first, second),
    ]:
        bound = 1e-12 * exact.abs() + 1e-15 * (slope * x).abs() + 1e-290
        within = (found - exact).abs() <= bound
        assert within.all(), f"at {x[~within][:3]}: {found[~within][:3]}, not {exact[~within][:3]}"


def limit(far_value):
    """The limit at infinity, from the value at 1e30."""
    vanished = torch.where(far_value.abs() < 1e-10, 0.0, far_value)
    return torch.where(far_value.abs() > 1e10, far_value * math.inf, vanished)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=str)
@every_case
def test_infinity_gives_the_limit(case, dtype):
    x = torch.tensor([-math.inf, math.inf], dtype=dtype)
    value, first, _ = case.exact(torch.tensor([-1e30, 1e30]))
    torch.testing.assert_close(case(x), limit(value).to(dtype), atol=0, rtol=1e-6)
    if case.name != "snake":  # Its derivative oscillates for ever.
        for found in (case.derivative(x), gradient(case, x)):
            torch.testing.assert_close(found, limit(first).to(dtype), atol=0, rtol=1e-6)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=str)
@every_case
def test_nan_gives_nan(case, dtype):
    x = torch.tensor([math.nan, -math.nan], dtype=dtype)
    assert case(x).isnan().all()
    assert case.derivative(x).isnan().all()


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=str)
@pytest.mark.parametrize("case", [case for case in CASES if case.kinks], ids=str)
def test_kinks_and_jumps_are_torchs(case, dtype):
    if (case.name, dtype) == ("rrelu", torch.float16):
        pytest.skip("torch has no float16 rrelu on the CPU")
    # Whole vectors, because torch's scalar loop can round a parameter differently.
    points = torch.tensor(case.kinks, dtype=dtype)
    if points.is_cuda and dtype == torch.float64 and case.name in ("hardswish", "hardsigmoid"):
        points = points.cpu()  # torch's GPU kernels hold 1/6 in float32, even for float64.
    x = points.repeat(64)
    # The peer rounds after each of its operations; the wrong side of a kink is far further off.
    rounding = 4 * torch.finfo(dtype).eps
    value = case.peer(x)
    allowed = rounding * value.abs().double() + ulp(x, dtype)
    assert ((case(x) - value).abs() <= allowed).all(), (case(points), value[: len(points)])
    for found in (case.derivative(x), gradient(case, x)):
        torch.testing.assert_close(found, gradient(case.peer, x), rtol=rounding, atol=rounding)


@every_dtype
@pytest.mark.parametrize("case", DEFAULT_CASES, ids=str)
def test_result_does_not_depend_on_position_or_size(case, dtype):
    scales = torch.tensor([0.01, 1.0, 4.0, 50.0]).repeat_interleave(250)
    x = (torch.randn(1000) * scales).to(dtype)
    order = torch.randperm(1000)
    for function in (case, case.derivative):
        whole = function(x)
        assert torch.equal(function(x[order]), whole[order])
        assert torch.equal(torch.cat([function(part) for part in x.split(37)]), whole)
