"""Random programs agree with eager in values, gradients, strides and aliasing."""

import os
from contextlib import nullcontext

import pytest

from nonlin.models import thresholds
from support import programs
from support.products import generated_products

# NONLIN_PROGRAMS=20000 runs the test at length.
COUNT = int(os.environ.get("NONLIN_PROGRAMS", 200))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", range(4))
def test_random_programs(part, monkeypatch):
    for name in ("TRAINING", "INFERENCE", "DEFERRED", "DEFERRED_IN_INFERENCE"):
        monkeypatch.setattr(thresholds, name, 16)
    monkeypatch.setattr(thresholds, "GPU_FACTOR", 1)
    with generated_products() if part % 2 else nullcontext():
        valid = [programs.check(seed) for seed in range(part, COUNT, 4)]
    assert sum(valid) > 0.7 * len(valid)
