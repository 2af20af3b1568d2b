"""What people and their tools expect of a package."""

import importlib.metadata
import subprocess
import sys

import pytest
from mypy import api

import nonlin
from nonlin.activations.keywords import Keywords

pytestmark = pytest.mark.cpu_only

RIGHT = [
    "nonlin.gelu(x, approximate='tanh')",
    "nonlin.leaky_relu(x, 0.2, inplace=True)",
    "nonlin.leaky_relu(x, negative_slope=0.2, inplace=True)",
    "nonlin.leaky_relu(x, 0.2, True)",
    "nonlin.accelerate(nonlin.nn.FeedForward(8))",
    "nonlin.__version__.split()",
]
WRONG = [
    "nonlin.gelux(x)",
    "nonlin.leaky_relu(x, negative_slop=0.2)",
    "nonlin.leaky_relu(x, negative_slop=0.2, inplace=True)",
]


def test_the_version():
    assert nonlin.__version__ == importlib.metadata.version("nonlin")


def test_a_type_checker_finds_misspellings(tmp_path):
    lines = ["import nonlin, torch", "x = torch.ones(3)", *RIGHT, *WRONG]
    (file := tmp_path / "use.py").write_text("\n".join(lines))
    report, _, _ = api.run([str(file)])
    errors = {
        int(line.split("use.py:")[1].split(":")[0])
        for line in report.splitlines()
        if ": error:" in line
    }
    assert [lines[number - 1] for number in sorted(errors)] == WRONG


def test_only_its_own_command_imports_the_benchmarks():
    script = "import sys, nonlin.cli.app; assert 'nonlin.bench' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_type_checker_knows_every_keyword_of_the_catalogue():
    members = map(nonlin.get, nonlin.names())
    names = {name for each in members for name in (*each.defaults, *each.options)}
    assert names == Keywords.__optional_keys__
