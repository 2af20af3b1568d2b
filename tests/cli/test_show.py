import json

import pytest
import torch
from rich.console import Console
from typer.testing import CliRunner

import nonlin
from nonlin.atlas import Atlas
from nonlin.cli.app import app

pytestmark = pytest.mark.cpu_only


def show(*arguments):
    return CliRunner().invoke(app, ["show", *arguments])


def test_names_and_formulas_get_facts_and_a_plot():
    result = show("gelu", "x * tanh(softplus(x))")
    assert result.exit_code == 0
    for text in ("x * ndtr(x)", "1.53353", "Hendrycks and Gimpel (2016)", "-0.3088 at x = -1.192"):
        assert text in result.stdout
    assert result.stdout.count("f′(x)") == 1
    assert "\n1  gelu\n2  x * tanh(softplus(x))\n" in result.stdout


def test_a_terminal_gets_the_same_plot():
    atlas, console = Atlas(["tanh"]), Console(width=80)
    with console.capture() as captured:
        console.print(atlas)
    plot = [line for line in str(atlas).splitlines() if "┤" in line]
    assert plot and all(line in captured.get() for line in plot)


def test_json_and_html_with_a_parameter_set(tmp_path):
    result = show("swish", "relu", "--set", "beta=2", "--json", "--html", str(tmp_path / "a.html"))
    swish, relu = json.loads(result.stdout)["activations"]
    assert (swish["parameters"], relu["parameters"]) == ({"beta": 2}, {})
    assert swish["minimum"]["value"] == pytest.approx(-0.278465 / 2, abs=1e-6)
    assert relu["maximum"]["value"] is None
    assert "<output>2</output>" in (tmp_path / "a.html").read_text(encoding="utf-8")


def test_without_arguments_it_lists_the_catalogue(tmp_path):
    lines = show("--html", str(tmp_path / "all.html")).stdout.splitlines()
    page = (tmp_path / "all.html").read_text(encoding="utf-8")
    listed = [each["name"] for each in json.loads(show("--json").stdout)["activations"]]
    assert {*nonlin.names(), "swiglu"} <= set(listed) <= {line.split()[0] for line in lines}
    assert all(f"<h2>{name}</h2>" in page for name in listed)


@pytest.mark.parametrize("formula", ["exp(1000 * x)", "1e-310 * x", "1e308 * x", "log(-1 - x*x)"])
def test_extreme_formulas_are_shown(formula, tmp_path):
    result = show(formula, "--html", str(tmp_path / "a.html"))
    assert result.exit_code == 0, result.exception


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gleu"], "No activation is called 'gleu'"),
        (["softmax"], "not a function of one number"),
        (["x +"], "Cannot read the formula"),
        (["swish", "--set", "betta=2"], "a parameter 'betta'"),
        (["swish", "--set", "beta"], "NAME=NUMBER"),
        (["swish", "--set", "beta=nan"], "finite"),
        (["celu", "--set", "alpha=0"], "an alpha other than 0"),
        (["--set", "beta=2"], "needs an activation"),
        (["relu", "--span", "0"], "span must be"),
    ],
)
def test_bad_input_gets_one_line(arguments, message):
    result = show(*arguments)
    assert result.exit_code == 1
    assert message in result.stderr and len(result.stderr.splitlines()) == 1


def test_python_shows_names_functions_and_modules_on_one_pair_of_axes():
    modules = torch.nn.ELU(0.5), nonlin.swish.module(beta=2), nonlin.gelu.module(approximate="tanh")
    shown = nonlin.show("relu", lambda x: x.sin(), nonlin.swiglu, *modules)
    lowest = [each.minimum.value for each in shown.entries]
    assert lowest[:2] + lowest[3:] == pytest.approx([0, -1, -0.5, -0.13923, -0.17004], abs=1e-5)
    notebook = shown._repr_html_()
    assert notebook.count("<svg") == 1
    assert all(f">{label}</text>" in notebook for label in ("1  relu", "3  swiglu", "5  swish"))
    assert "\x1b" not in str(shown)
