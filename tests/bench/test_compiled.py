"""Inductor is swapped for a back end that counts graphs, so these tests need no C++ compiler."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from nonlin.bench import Options, run
from nonlin.bench.compiled import compiled
from nonlin.bench.workloads import SMOOTH_FUNCTIONS


@pytest.fixture
def counter(monkeypatch):
    counter, real_compile = CompileCounter(), torch.compile

    def counting_compile(function, *, options, **settings):
        return real_compile(function, backend=counter, **settings)

    monkeypatch.setattr(torch, "compile", counting_compile)
    yield counter
    compiled.cache_clear()
    torch.compiler.reset()


def test_one_graph_serves_every_size_and_the_recompile_limit_is_never_met(counter):
    [result] = run(["catalogue"], Options(sizes=[64, 1000], threads=[1], seconds=0)).results
    assert all("compile" in cell.seconds for cell in result.cells)
    assert counter.frame_count == 2 * len(SMOOTH_FUNCTIONS) > torch._dynamo.config.recompile_limit


def test_a_silent_return_to_eager_is_an_error(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **settings: function)
    with pytest.raises(OSError, match=r"without compiling.*--no-compile"):
        compiled(SMOOTH_FUNCTIONS[0], torch.float32, 1, False)
