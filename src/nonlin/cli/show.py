"""`nonlin show`."""

from typing import Annotated

import typer

from nonlin.atlas.report import SPAN, Atlas, Catalogue
from nonlin.cli.arguments import parse_settings
from nonlin.cli.output import HtmlOption, JsonOption, emit, fail

ActivationsArgument = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[ACTIVATION]...",
        help="Names, or formulas in x. Without one, the catalogue is listed.",
    ),
]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=NUMBER", help="A parameter's value. Repeatable."),
]


def show(
    activations: ActivationsArgument = None,
    settings: SetOption = None,
    span: Annotated[float, typer.Option(help="Plot from -SPAN to SPAN.")] = SPAN,
    json: JsonOption = False,
    html: HtmlOption = None,
) -> None:
    """Describe and plot activations: formula, derivative, range, gain and source."""
    values = parse_settings(settings, "--set", "beta=2")
    if values and not activations:
        fail("--set needs an activation, as in: nonlin show swish --set beta=2")
    emit(Atlas(activations, values, span) if activations else Catalogue(span), json, html)
