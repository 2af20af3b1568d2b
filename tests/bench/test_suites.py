import itertools
import math
import os

import pytest
import torch

import nonlin
from nonlin.bench import SUITES, Options, conditions, feed_forward, probes, run
from nonlin.bench.grid import Grid
from nonlin.bench.processes import probe
from nonlin.bench.suite import Cell
from nonlin.bench.workloads import SMOOTH_FUNCTIONS


def labels(suite, *names):
    return [tuple(map(case.labels.get, names)) for case in SUITES[suite].cases(Options())]


def test_the_headline_covers_eleven_functions_two_dtypes_two_passes_and_three_odd_sizes():
    names = "sigmoid tanh elu selu softplus silu gelu gelu_tanh mish swiglu geglu"
    choices = (names.split(), ("float32", "bfloat16"), ("fwd", "fwd+bwd"), (5, 6, 7))
    found = labels("headline", "function", "dtype", "pass", "size")
    assert all(size % 2 and math.log10(size) % 1 < 0.01 for *_, size in found)
    rounded = [(*rest, int(math.log10(size))) for *rest, size in found]
    assert rounded == list(itertools.product(*choices))


def test_the_catalogue_suite_leaves_no_function_out():
    assert {name for (name,) in labels("catalogue", "function")} >= set(nonlin.names())


@pytest.mark.parametrize(
    "name", ["catalogue", "sizes", "formulas", "calls", "rows", "learned", "values"]
)
def test_each_target_of_a_grid_finds_cells_to_judge(name):
    suite = SUITES[name]
    everyone = dict.fromkeys(["nonlin", "eager", "clone", "warm copy", "fixed", "normal"], 1.0)
    cells = [Cell(case.labels, everyone) for case in suite.cases(Options())]
    assert len({tuple(cell.labels.values()) for cell in cells}) == len(cells)
    assert not any(math.isnan(target.figure(cells)) for target in suite.targets)


def test_a_case_runs_on_its_threads_and_gives_the_old_count_back():
    before, seen = torch.get_num_threads(), set()
    calls = {"spy": lambda: seen.add(torch.get_num_threads())}
    grid = Grid(SMOOTH_FUNCTIONS[:1], lambda point, options: calls, sizes=[1], passes=["fwd"])
    for case in grid(Options(threads=[os.cpu_count(), 1], seconds=0)):
        case.measure()
        assert torch.get_num_threads() == before
    assert seen == {1, os.cpu_count()}


def test_a_narrowed_run_does_not_claim_to_be_standard():
    options = Options(functions=["tanh"], sizes=[8], threads=[1], compile=False, seconds=0)
    assert [result.standard for result in run(options=options).results] == [False]


def test_feed_forward_memory_is_what_the_shapes_say():
    size = feed_forward.Size(32, 16)
    (case,) = feed_forward.block_cases([size], Options(), ["gelu"], ["held memory"])
    # The result, and one or two tensors of four times its width.
    assert case.measure() == {"nonlin": 5 * 32 * 16 * 4, "eager": 9 * 32 * 16 * 4}


def test_startup_measures_what_its_targets_read():
    cells = [Cell({}, probe("startup"))]
    assert all(target.figure(cells) > 0 for target in SUITES["startup"].targets[:3])


def test_the_depth_probe_gets_a_new_model_for_each_call(monkeypatch):
    models = []
    monkeypatch.setattr(nonlin, "accelerate", models.append)
    assert list(probes.depth("demo", 3)) == ["first call", "later call"]
    assert [len(model.blocks) for model in set(models)] == [3] * 4


def test_the_growth_probe_sees_a_leak(monkeypatch):
    kept = []
    # Blocks this large come straight from the system, whatever was freed before.
    monkeypatch.setattr(nonlin, "gelu", lambda x: kept.append(torch.ones(2**24)) or 2 * x)
    assert probes.growth("calls", 1, 2)["growth"] > 2**26


@pytest.mark.parametrize(
    ("mode", "variable", "runs"),
    [("madvise", "1", True), ("madvise", "0", False), ("always", "0", True)],
)
def test_equal_pages_runs_only_where_torch_gets_the_same_pages(monkeypatch, mode, variable, runs):
    monkeypatch.setattr(conditions, "huge_page_mode", lambda: mode)
    monkeypatch.setenv("THP_MEM_ALLOC_ENABLE", variable)
    assert len(SUITES["equal-pages"].cases(Options())) == (132 if runs else 0)


def test_a_case_that_two_parts_of_a_suite_give_is_run_once():
    options = Options(["tanh"], sizes=[8], dtypes=["float16"], threads=[1])
    assert [case.labels["pass"] for case in SUITES["catalogue"].cases(options)] == [
        "fwd",
        "fwd+bwd",
    ]
