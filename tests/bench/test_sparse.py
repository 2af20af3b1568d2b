import math

import pytest

from nonlin.bench import SUITES, Options
from nonlin.bench.sparse import block_runners
from nonlin.bench.suite import Cell
from support.kernels import needs_kernels

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize("percent", [4, 50])
def test_a_block_has_the_density_that_its_label_says(percent):
    runner = block_runners(128, 200, percent)["nonlin"]
    active = runner.model.up(*runner.inputs.args) > 0
    assert active.float().mean().item() == pytest.approx(percent / 100, rel=0.05)


def test_each_target_finds_cells_to_judge():
    suite = SUITES["sparse"]
    cells = [Cell(case.labels, {"nonlin": 1.0, "eager": 2.0}) for case in suite.cases(Options())]
    assert len({tuple(cell.labels.values()) for cell in cells}) == len(cells)
    assert not any(math.isnan(target.figure(cells)) for target in suite.targets)


@needs_kernels
def test_the_memory_target_is_met():
    suite = SUITES["sparse"]
    case = next(each for each in suite.cases(Options()) if "memory" in each.labels["measure"])
    cell = Cell(case.labels, case.measure())
    assert cell.values["eager"] == 1000 * 2048 * 4
    assert suite.targets[-1].is_met(suite.targets[-1].figure([cell]))
