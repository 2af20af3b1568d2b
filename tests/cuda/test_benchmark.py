"""The GPU's benchmark, rehearsed in the interpreter at a tiny size."""

import math

import pytest
import torch

from nonlin.bench import Options, gpu
from nonlin.bench.suite import HELD, Cell

pytestmark = [pytest.mark.cpu_only, pytest.mark.usefixtures("through_triton", "small_losses")]

TINY = gpu.Scale("cpu", tokens=16, width=128, features=32, classes=64, queued=1)


@pytest.mark.parametrize(
    "name", dict.fromkeys(c.labels["function"] for c in gpu.gpu_cases(Options(), TINY)[:-2])
)
def test_the_contenders_compute_the_same_function(name):
    functions, inputs = gpu._contenders(name, TINY)
    found, expected = (functions[key](*inputs) for key in ("nonlin", "eager"))
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.02)


def test_every_target_but_those_of_absent_peers_gets_a_figure():
    names = ["swiglu", "slow_snake", "rms_norm", "feed-forward", "linear_cross_entropy"]
    cases = gpu.gpu_cases(Options(functions=names, compile=False, seconds=0), TINY)
    cells = [Cell(case.labels, case.measure()) for case in cases]
    absent = [each.description for each in gpu.GPU.targets if math.isnan(each.figure(cells))]
    assert absent == [
        "speed-up over torch.compile, worst",
        "speed-up over Liger, worst",
        "linear_cross_entropy over Liger",
    ]
    (memory,) = [cell.values for cell in cells if cell.labels["measure"] == HELD]
    hidden = TINY.tokens * TINY.width * 2
    assert {name: round(held / hidden) for name, held in memory.items()} == {
        "nonlin": 2,
        "eager": 4,
    }
