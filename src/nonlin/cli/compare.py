"""`nonlin compare`."""

import re
from typing import Annotated

import typer

from nonlin.cli import study_options as options
from nonlin.cli.output import HtmlOption, JsonOption

Activations = Annotated[
    list[str] | None,
    typer.Option(
        "--activations",
        "-a",
        metavar="NAMES",
        help="Names with commas between them, or one formula. Repeatable. "
        "By default relu,gelu,silu,tanh,swiglu.",
    ),
]
Baseline = Annotated[
    str | None, typer.Option(metavar="NAME", help="Test each of the others against this one.")
]


def compare(
    data: options.Data = None,
    activations: Activations = None,
    baseline: Baseline = None,
    seeds: options.Seeds = None,
    lrs: options.Lrs = None,
    steps: options.Steps = None,
    batch: options.Batch = None,
    encoding: options.Encoding = None,
    store: options.Store = None,
    jobs: options.Jobs = None,
    target: options.Target = None,
    hidden: options.Hidden = None,
    kind: options.Kind = None,
    metric: options.Metric = None,
    categorical: options.Categorical = None,
    numeric: options.Numeric = None,
    ignore: options.Ignore = None,
    group: options.Group = None,
    time: options.Time = None,
    width: options.Width = None,
    layers: options.Layers = None,
    context: options.Context = None,
    json: JsonOption = False,
    html: HtmlOption = None,
) -> None:
    """Train with several activations under equal conditions, and test whether any is better."""
    arguments = dict(locals())
    from nonlin import studies

    arguments["activations"] = [name for each in activations or [] for name in _names(each)]
    options.run_study(studies.compare, arguments)


def _names(text: str) -> list[str]:
    """Split a list of names at its commas. A formula is not split."""
    return [text] if re.search(r"[(=]", text) else text.split(",")
