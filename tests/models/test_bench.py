import pytest

from nonlin.bench import SUITES, Options
from nonlin.bench.models import HELD, INFERENCE, PEAK, Subject, model_cases, model_targets
from nonlin.bench.suite import Cell
from nonlin.workloads.inputs import Sizes

pytestmark = pytest.mark.cpu_only


def test_the_suite_has_a_target_for_each_case():
    assert len(SUITES["models"].cases(Options())) == len(SUITES["models"].targets)


def test_targets_read_their_own_cells_the_right_way_up():
    goals = ((HELD, 0.6), (PEAK, 0.1), (INFERENCE, 1.0))
    subjects = [Subject("demo", "nonlin.workloads.demo:Transformer", Sizes(2, 128), goals)]
    cases = model_cases(Options(compile=False, seconds=0), subjects)
    cells = [Cell(case.labels, case.measure()) for case in cases]
    held, peak, speed = model_targets(subjects)
    assert held.is_met(held.figure(cells)) and not peak.is_met(peak.figure(cells))
    assert speed.figure(cells) == cells[2].values["eager"] / cells[2].values["nonlin"]
