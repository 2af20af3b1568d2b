"""The race is fair: everyone computes the same thing from the same tensors."""

import pytest
import torch

from nonlin.bench import Options
from nonlin.bench.contenders import HARD_VALUES, across_values, against_peers, normal_tensors
from nonlin.bench.grid import Point
from nonlin.bench.workloads import SMOOTH_FUNCTIONS, USER_FORMULAS, Workload

NO_COMPILE = Options(compile=False)


def point(workload, backward):
    return Point(workload, torch.float32, threads=1, backward=backward, size=100)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("workload", SMOOTH_FUNCTIONS + USER_FORMULAS, ids=lambda each: each.name)
def test_nonlin_and_eager_agree(workload, backward):
    calls = against_peers(point(workload, backward), NO_COMPILE)
    torch.testing.assert_close(calls["nonlin"](), calls["eager"]())


@pytest.mark.parametrize("workload", USER_FORMULAS, ids=lambda each: each.name)
def test_user_formulas_have_four_or_more_operations(workload):
    nodes = torch.fx.symbolic_trace(workload.eager).graph.nodes
    assert sum(node.op == "call_function" for node in nodes) >= 4


def test_backward_gets_a_dense_gradient_and_accumulates_nothing():
    product = point(Workload("product", torch.mul, torch.mul, inputs=2), backward=True)
    (left, right), gradient = normal_tensors(product)
    calls = against_peers(product, NO_COMPILE)
    assert len(gradient.unique()) == 100
    for _ in range(2):
        torch.testing.assert_close(calls["eager"](), (gradient * right, gradient * left))
    torch.testing.assert_close(calls["copy"](), [left, right, gradient])


def test_each_kind_of_value_reaches_the_function():
    calls = across_values(point(Workload("same", torch.clone, torch.clone), False), NO_COMPILE)
    assert calls["normal"]().std() == pytest.approx(1, rel=0.2)
    assert calls["std 30"]().std() == pytest.approx(30, rel=0.2)
    assert calls["near -13"]().mean() == pytest.approx(-13, abs=0.2)
    assert 1e-21 < calls["near 1e-20"]().abs().median() < 1e-19


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_subnormal_values_are_subnormal_in_their_own_dtype(dtype):
    values = HARD_VALUES["subnormal"](torch.linspace(0.5, 5, 20, dtype=dtype)).double()
    assert ((values > 0) & (values < torch.finfo(dtype).smallest_normal)).all()
