"""Inductor is swapped for a back end that counts graphs, so these tests need no C++ compiler."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from nonlin.bench import Options, contenders, run
from nonlin.bench.compiled import compiled, settings
from nonlin.bench.conditions import using_threads
from nonlin.bench.workloads import SMOOTH_FUNCTIONS


@pytest.fixture
def counter(monkeypatch):
    counter, real_compile = CompileCounter(), torch.compile

    def counting_compile(function, *, options, **settings):
        return real_compile(function, backend=counter, **settings)

    monkeypatch.setattr(torch, "compile", counting_compile)
    yield counter
    contenders._compiled_for.cache_clear()
    torch.compiler.reset()


def race(functions, **choices):
    options = Options(functions, dtypes=["float32"], threads=[1], seconds=0, **choices)
    [result] = run(["headline"], options).results
    assert all("compile" in cell.values for cell in result.cells)


def test_one_graph_serves_every_large_size_and_the_recompile_limit_is_never_met(counter):
    race([each.name for each in SMOOTH_FUNCTIONS[:5]], sizes=[2**15, 33 * 1031])
    assert counter.frame_count == 2 * 5 > torch._dynamo.config.recompile_limit


@pytest.mark.parametrize(
    "choices", [{"sizes": [64, 96]}, {"sizes": [2**15, 2**16], "static": True}]
)
def test_small_or_static_sizes_get_a_graph_each(counter, choices):
    race(["tanh"], **choices)
    assert counter.frame_count == 4


def test_a_silent_return_to_eager_is_an_error(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **settings: function)
    with pytest.raises(OSError, match=r"without compiling.*--no-compile"):
        compiled(torch.tanh, lambda function: function(torch.ones(3)), dynamic=False)


def test_inductor_knows_the_settings_and_is_told_the_thread_count():
    import torch._inductor

    with using_threads(3):
        assert settings()["cpp.threads"] == 3
    assert set(settings()) <= set(torch._inductor.list_options())
