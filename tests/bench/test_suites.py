import os

import torch

from nonlin.bench import SUITES, Options, run
from nonlin.bench.grid import Grid
from nonlin.bench.startup import measure_startup
from nonlin.bench.workloads import SMOOTH_FUNCTIONS


def test_the_catalogue_suite_covers_nine_functions_two_passes_and_three_sizes():
    labels = [case.labels for case in SUITES["catalogue"].cases(Options())]
    names = ["sigmoid", "tanh", "elu", "selu", "softplus", "silu", "gelu", "gelu_tanh", "mish"]
    assert [(each["function"], each["pass"], each["size"]) for each in labels] == [
        (name, direction, size)
        for name in names
        for direction in ("fwd", "fwd+bwd")
        for size in (2**16, 2**20, 2**24)
    ]


def test_a_case_runs_on_its_threads_and_gives_the_old_count_back():
    before, seen = torch.get_num_threads(), set()
    calls = {"spy": lambda: seen.add(torch.get_num_threads())}
    grid = Grid(SMOOTH_FUNCTIONS[:1], lambda point, options: calls, sizes=[1], backward=[False])
    for case in grid(Options(threads=[os.cpu_count(), 1], seconds=0)):
        case.measure()
        assert torch.get_num_threads() == before
    assert seen == {1, os.cpu_count()}


def test_a_narrowed_run_does_not_claim_to_be_standard():
    options = Options(functions=["tanh"], sizes=[8], threads=[1], compile=False, seconds=0)
    assert [result.standard for result in run(options=options).results] == [False, False]


def test_startup_measures_what_its_targets_read():
    seconds = measure_startup(processes=1)
    assert list(seconds) == [target.description for target in SUITES["startup"].targets]
