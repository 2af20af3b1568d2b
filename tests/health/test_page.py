import sys

import pytest
import torch
from torch import nn

import nonlin
from nonlin.bench import SUITES, Options, health
from nonlin.bench.suite import Cell
from support.browser import opened

pytestmark = pytest.mark.cpu_only

HOSTILE = "<img src=x onerror=alert(1)>$\\x$"


@pytest.fixture
def report():
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16))
    model.add_module(HOSTILE, nn.ReLU())
    model[2].bias.data[:12] = -9
    return nonlin.diagnose(model, [torch.randn(64, 8)])


def test_the_page_in_a_browser(report, tmp_path):
    report.save(tmp_path / "report.html")
    with opened(tmp_path / "report.html") as page:
        assert page.locator("h2").all_inner_texts() == [
            "Findings: warning (Sequential)",
            "Gradient size by depth",
            "Inputs over each activation",
            "Activations",
        ]
        assert HOSTILE in page.locator("table").first.inner_text()
        assert HOSTILE in page.locator("svg").last.text_content()
        assert page.locator("img").count() == 0
        assert all(svg.bounding_box()["height"] > 100 for svg in page.locator("svg").all())


def test_a_notebook_gets_a_fragment_also_without_matplotlib(report, monkeypatch):
    html = report._repr_html_()
    assert html.index("dead_units") < html.index("<svg") and "<html" not in html
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "Plots need matplotlib" in report._repr_html_()


def test_the_benchmark_gives_each_target_a_figure(monkeypatch):
    tiny = nn.Sequential(nn.Linear(4, 16), nn.ELU()), torch.randn(32, 4)
    monkeypatch.setattr(health, "MODELS", {"tiny": lambda: tiny})
    cells = [Cell(c.labels, c.measure()) for c in SUITES["health"].cases(Options(seconds=0))]
    assert all(target.figure(cells) > 0 for target in SUITES["health"].targets)
