"""Arguments that several commands take."""

from enum import StrEnum, auto
from typing import Annotated

import typer


class Dtype(StrEnum):
    float32 = auto()
    bfloat16 = auto()
    float16 = auto()


ModelArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="[MODEL]",
        help="A hub name, a model's or adapter's folder, file.py:function or "
        "package.module:function. Without one, a small bundled transformer.",
    ),
]
ShapeOption = Annotated[
    str | None,
    typer.Option(metavar="SHAPE", help="The shape of a floating-point input, as in 8,3,224,224."),
]
DtypeOption = Annotated[Dtype, typer.Option(help="The dtype to load the model in.")]


def parse_settings(texts: list[str] | None, option: str, example: str) -> dict[str, float]:
    """The values of a repeatable NAME=NUMBER option."""
    settings = {}
    for text in texts or ():
        name, _, number = text.partition("=")
        try:
            settings[name.strip()] = float(number)
        except ValueError:
            raise ValueError(
                f"{option} takes NAME=NUMBER, such as {example}, but got {text!r}"
            ) from None
    return settings
