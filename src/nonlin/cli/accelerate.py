"""`nonlin accelerate`."""

from enum import StrEnum, auto
from typing import Annotated

import torch
import typer
from rich.console import Console

from nonlin.cli.output import HtmlOption, JsonOption, emit, fail, stdout_to_stderr
from nonlin.trial.comparison import run_trial
from nonlin.workloads.inputs import Sizes, parse_shape
from nonlin.workloads.loading import load


class Dtype(StrEnum):
    float32 = auto()
    bfloat16 = auto()
    float16 = auto()


ModelArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="[MODEL]",
        help="A hub name, a local folder or package.module:factory. "
        "Without one, a small bundled transformer.",
    ),
]
ShapeOption = Annotated[
    str | None,
    typer.Option(metavar="SHAPE", help="A floating-point input's whole shape: 8,3,224,224."),
]


def accelerate(
    model: ModelArgument = None,
    batch: Annotated[int, typer.Option(min=1, help="Samples in a batch.")] = Sizes.batch,
    tokens: Annotated[int, typer.Option(min=1, help="Tokens in a sample.")] = Sizes.tokens,
    input_shape: ShapeOption = None,
    dtype: Annotated[Dtype, typer.Option(help="The dtype to load the model in.")] = Dtype.float32,
    seconds: Annotated[float, typer.Option(min=0, help="The least time to spend timing.")] = 10.0,
    dropout: Annotated[bool, typer.Option(help="Replace dropout, and its random stream.")] = True,
    json: JsonOption = False,
    html: HtmlOption = None,
) -> None:
    """Make a model leaner and faster, check it, and measure it before and after."""
    sizes = Sizes(batch, tokens, None if input_shape is None else parse_shape(input_shape))
    with stdout_to_stderr():
        workload = load(model, sizes, getattr(torch, dtype))
        with Console(stderr=True).status("Starting", refresh_per_second=2) as status:
            trial = run_trial(workload, seconds, dropout, announce=status.update)
    emit(trial, json, html)
    if not trial.agrees:
        fail("the accelerated model's results differ from the original's")
