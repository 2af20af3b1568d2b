"""`nonlin show`."""

from typing import Annotated

import typer

from nonlin.atlas.report import SPAN, Atlas, Catalogue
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
    typer.Option("--set", metavar="NAME=NUMBER", help="A parameter's value. May be repeated."),
]


def show(
    activations: ActivationsArgument = None,
    settings: SetOption = None,
    span: Annotated[float, typer.Option(help="Plot from -SPAN to SPAN.")] = SPAN,
    json: JsonOption = False,
    html: HtmlOption = None,
) -> None:
    """Describe and plot activations: formula, derivative, range, gain and source."""
    values = dict(map(_setting, settings or []))
    if values and not activations:
        fail("--set needs an activation, as in: nonlin show swish --set beta=2")
    emit(Atlas(activations, values, span) if activations else Catalogue(span), json, html)


def _setting(text: str) -> tuple[str, float]:
    name, _, number = text.partition("=")
    try:
        return name.strip(), float(number)
    except ValueError:
        fail(f"--set takes NAME=NUMBER, such as beta=2, but got {text!r}")
