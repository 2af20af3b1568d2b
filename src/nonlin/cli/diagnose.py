"""`nonlin diagnose`."""

from dataclasses import replace
from enum import StrEnum, auto
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from nonlin.cli.arguments import Dtype, DtypeOption, ModelArgument, ShapeOption, parse_settings
from nonlin.cli.output import HtmlOption, JsonOption, emit, stdout_to_stderr
from nonlin.loading.workload import as_model_error, load
from nonlin.workloads.inputs import Sizes, parse_shape

# The exit status for --fail-on. 1 and 2 mean that the command could not run.
FAILED_CHECK = 3


class Level(StrEnum):
    warning = auto()
    error = auto()


TextOption = Annotated[Path | None, typer.Option(metavar="FILE", help="Text to run the model on.")]
DataOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="The model's inputs, as .npy, .npz or .safetensors."),
]
ThresholdOption = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=NUMBER", help="Such as dead_units=0.3. Repeatable."),
]
FailOption = Annotated[
    Level | None,
    typer.Option(
        help=f"Exit with status {FAILED_CHECK} on such a finding, or without enough data."
    ),
]


def diagnose(
    model: ModelArgument = None,
    text: TextOption = None,
    data: DataOption = None,
    encoding: Annotated[str, typer.Option(help="The encoding of the --text file.")] = "utf-8",
    batch: Annotated[int, typer.Option(min=1, help="Samples in a batch.")] = 8,
    batches: Annotated[int, typer.Option(min=1, help="Run at most this many batches.")] = 8,
    tokens: Annotated[int, typer.Option(min=1, help="Tokens in a sample.")] = Sizes.tokens,
    input_shape: ShapeOption = None,
    dtype: DtypeOption = Dtype.float32,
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
    thresholds = health.Thresholds.of(parse_settings(threshold, "--threshold", "dead_units=0.3"))
    contents = None if text is None else read_text(text, encoding)
    tensors = None if data is None else feeds.read_tensors(data)
    sizes = Sizes(batch, tokens, None if input_shape is None else parse_shape(input_shape))
    with stdout_to_stderr():
        # With --data, the shape of the input need not be guessed.
        guessed = sizes if tensors is None else replace(sizes, shape=(1,))
        workload = load(model, guessed, getattr(torch, dtype))
        feed: Any
        notes = []
        if contents is not None:
            feed = feeds.from_text(workload, contents, sizes, batches)
        elif tensors is not None:
            feed = feeds.from_tensors(workload, tensors, batch)
        else:
            feed, note = feeds.bundled(workload, sizes, batches)
            notes.append(note)
        with as_model_error(f"cannot run {workload.name}"):
            report = health.diagnose(
                workload.model, feed, thresholds=thresholds, max_batches=batches
            )
    emit(replace(report, notes=[*report.notes, *notes], name=workload.name), json, html)
    passing = ["healthy", "partly checked", *["warning"] * (fail_on is Level.error)]
    if fail_on is not None and report.verdict not in passing:
        raise typer.Exit(FAILED_CHECK)
