"""The error measures, `check`, and the sweep that publishes them."""

import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import nonlin
from nonlin.activations.accuracy import Contract, WorstError, sample_inputs, ulp
from support.catalogue import Case

pytestmark = pytest.mark.cpu_only


def worst(x, result, exact, slope=0.0, quantity="value", dtype=torch.float32):
    wide = torch.tensor([[exact], [slope]], dtype=torch.float64)
    contract = Contract(quantity, torch.tensor([x], dtype=dtype), *wide)
    return contract.worst_error(torch.tensor([result], dtype=dtype))


@given(st.floats(-(2.0**127), 2.0**127, width=32))
def test_ulp_is_numpys_spacing(value):
    assert ulp(torch.tensor(value), torch.float32).item() == np.spacing(np.float32(abs(value)))


@pytest.mark.parametrize(("dtype", "count"), [(torch.bfloat16, 65_280), (torch.float16, 63_488)])
def test_the_16_bit_sample_is_every_finite_number(dtype, count):
    assert len(sample_inputs(dtype).view(torch.int16).unique()) == count


def test_the_bound_is_the_contracts():
    two_ulp_off = 1 + 2 * 2**-23
    assert worst(4.0, two_ulp_off, 1.0) == WorstError(2.0, 4.0, 2 / 4, 4.0)
    assert worst(4.0, two_ulp_off, 1.0, quantity="derivative").share == 2 / 8
    assert worst(4.0, two_ulp_off, 1.0, slope=-0.5).share == 2 / (4 + 2 * 0.5 * 4)
    assert worst(4.0, 1 + 2**-7, 1.0, slope=100.0, dtype=torch.bfloat16).share == 1


def test_overflow_and_nan_are_right_only_where_expected():
    assert worst(1.0, math.inf, 1e60).share == 0
    assert worst(1.0, math.nan, math.nan).share == 0
    for result, exact in [(math.inf, 1e38), (-math.inf, 1e60), (math.nan, 1.0), (1.0, math.nan)]:
        assert worst(1.0, result, exact).share > 1


def test_an_error_below_the_floor_does_not_count():
    assert worst(1.0, 0.0, 1e-36).ulps == 0
    assert worst(1.0, 0.0, 1e-34).share > 1


def test_a_lost_tail_is_found():
    x = torch.linspace(-10, 10, 2001)
    value, first, _ = Case("gelu").exact(x)
    error = Contract("value", x, value, first).worst_error(x * (1 + torch.erf(x / 2**0.5)) / 2)
    assert error.share > 1e4
    assert error.share_input < -4


def test_check_agrees_with_the_independent_reference():
    report = nonlin.swish.check(beta=0.3)
    assert report.within_contract
    assert len(report.measurements) == 6
    found = report.measurements[0].worst
    x = torch.tensor([found.ulps_input])
    exact = Case("swish", {"beta": 0.3}).exact(x)[0]
    error = (nonlin.swish(x, beta=0.3) - exact).abs() / ulp(exact, torch.float32)
    assert found.ulps == pytest.approx(error.item(), rel=1e-5)
    assert "swish(x, beta=0.3)" in str(report)
    assert json.loads(report.to_json())["measurements"][0]["worst"]["ulps"] == found.ulps


def test_check_exposes_a_formula_that_cancels():
    @nonlin.activation
    def careless(x):
        return torch.sqrt(F.softsign(x) ** 2 + 1) - 1

    report = careless.check()
    assert not report.within_contract
    assert abs(report.measurements[0].worst.share_input) < 0.01


@pytest.mark.parametrize(
    ("name", "values"),
    [("hardshrink", {"lambd": 0.3}), ("prelu", {"weight": torch.tensor([0.1])}), ("identity", {})],
)
def test_check_raises_no_false_alarm(name, values):
    with torch.inference_mode():
        report = nonlin.get(name).check(**values)
    assert report.within_contract, report


def test_check_takes_one_value_at_a_time():
    with pytest.raises(ValueError, match="one value of alpha"):
        nonlin.snake.check(alpha=torch.ones(3))


def test_the_sweep_prints_a_row_for_each_function():
    tool = Path(__file__).parents[2] / "tools" / "accuracy.py"
    command = [sys.executable, tool, "relu", "silu", "--stride", "100003", "--jobs", "1"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    relu, silu = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:])
    assert relu == ["relu", *["0.00"] * 8]
    assert 0.1 < float(silu[3]) <= 1
