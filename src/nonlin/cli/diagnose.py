"""`nonlin diagnose`."""

from dataclasses import replace
from enum import StrEnum, auto
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from nonlin.cli.accelerate import Dtype, ModelArgument, ShapeOption
from nonlin.cli.output import HtmlOption, JsonOption, emit, stdout_to_stderr
from nonlin.workloads.inputs import Sizes, parse_shape
from nonlin.workloads.loading import blaming_the_model, load

# Apart from 1 and 2, which say that the command could not do its work.
SICK = 3


class Level(StrEnum):
    warning = auto()
    error = auto()


TextOption = Annotated[Path | None, typer.Option(metavar="FILE", help="Text to run the model on.")]
DataOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Its inputs, as .npy, .npz or .safetensors."),
]
ThresholdOption = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=VALUE", help="Such as dead_units=0.3. It can be repeated."),
]
FailOption = Annotated[
    Level | None,
    typer.Option(help=f"Exit with status {SICK} on such a finding, or without enough data."),
]


def diagnose(
    model: ModelArgument = None,
    text: TextOption = None,
    data: DataOption = None,
    encoding: Annotated[str, typer.Option(help="That of the text.")] = "utf-8",
    batch: Annotated[int, typer.Option(min=1, help="Samples in a batch.")] = 8,
    batches: Annotated[int, typer.Option(min=1, help="The most batches to run.")] = 8,
    tokens: Annotated[int, typer.Option(min=1, help="Tokens in a sample.")] = Sizes.tokens,
    input_shape: ShapeOption = None,
    dtype: Annotated[Dtype, typer.Option(help="The dtype to load the model in.")] = Dtype.float32,
    threshold: ThresholdOption = None,
    fail_on: FailOption = None,
    json: JsonOption = False,
    html: HtmlOption = None,
) -> None:
    """Say what keeps a model from learning, and how to fix it."""
    from nonlin import health
    from nonlin.health import feeds
    from nonlin.studies.reading import read_text

    if text is not None and data is not None:
        raise ValueError("give --text or --data, not both")
    limits = health.Thresholds.of(dict(map(_setting, threshold or ())))
    words = None if text is None else read_text(text, encoding)
    tensors = None if data is None else feeds.read_tensors(data)
    sizes = Sizes(batch, tokens, None if input_shape is None else parse_shape(input_shape))
    with stdout_to_stderr():
        # With data at hand, the shape of the input need not be guessed.
        guessed = sizes if tensors is None else replace(sizes, shape=(1,))
        workload = load(model, guessed, getattr(torch, dtype))
        feed: Any
        notes = []
        if words is not None:
            feed = feeds.from_text(workload, words, sizes, batches)
        elif tensors is not None:
            feed = feeds.from_tensors(workload, tensors, batch)
        else:
            feed, note = feeds.bundled(workload, sizes, batches)
            notes.append(note)
        with blaming_the_model(f"cannot run {workload.name}"):
            report = health.diagnose(workload.model, feed, thresholds=limits, max_batches=batches)
    emit(replace(report, notes=[*report.notes, *notes], name=workload.name), json, html)
    passing = ["healthy", "partly checked", *["warning"] * (fail_on is Level.error)]
    if fail_on is not None and report.verdict not in passing:
        raise typer.Exit(SICK)


def _setting(text: str) -> tuple[str, float]:
    name, _, value = text.partition("=")
    try:
        return name.strip(), float(value)
    except ValueError:
        raise ValueError(f"a threshold looks like dead_units=0.3, but got {text!r}") from None
