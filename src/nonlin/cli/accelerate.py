"""`nonlin accelerate`."""

from typing import Annotated

import torch
import typer
from rich.console import Console

from nonlin.cli.arguments import Dtype, DtypeOption, ModelArgument, ShapeOption
from nonlin.cli.output import HtmlOption, JsonOption, emit, fail, stdout_to_stderr
from nonlin.loading.training import LORA_RANK, Recipe, load_for_training
from nonlin.measure.memory import parse_bytes
from nonlin.trial.comparison import run_trial
from nonlin.workloads.inputs import parse_shape

BatchOption = Annotated[
    int | None, typer.Option(min=1, help="Samples in a batch. Default: chosen for the model.")
]
TokensOption = Annotated[
    int | None, typer.Option(min=1, help="Tokens in a sample. Default: chosen for the model.")
]
MemoryOption = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="Estimate the largest batch that fits, as in 8GiB."),
]
LoraOption = Annotated[
    bool, typer.Option("--lora", help=f"Train LoRA of rank {LORA_RANK} on all linear layers.")
]
CheckpointingOption = Annotated[
    bool, typer.Option("--checkpointing", help="Use gradient checkpointing.")
]
AutocastOption = Annotated[bool, typer.Option("--autocast", help="Use bfloat16 autocast.")]


def accelerate(
    model: ModelArgument = None,
    batch: BatchOption = None,
    tokens: TokensOption = None,
    input_shape: ShapeOption = None,
    memory: MemoryOption = None,
    lora: LoraOption = False,
    checkpointing: CheckpointingOption = False,
    autocast: AutocastOption = False,
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "cpu",
    dtype: DtypeOption = Dtype.float32,
    head: Annotated[bool, typer.Option(help="Include the model's output head and loss.")] = True,
    seconds: Annotated[float, typer.Option(min=0, help="Time for at least this long.")] = 10.0,
    dropout: Annotated[bool, typer.Option(help="Use nonlin's dropout, whose masks differ.")] = True,
    json: JsonOption = False,
    html: HtmlOption = None,
) -> None:
    """Accelerate a model, check its results, and measure a training step before and after."""
    limit = None if memory is None else parse_bytes(memory)
    recipe = Recipe(
        batch=batch,
        tokens=tokens,
        shape=None if input_shape is None else parse_shape(input_shape),
        dtype=getattr(torch, dtype),
        head=head,
        lora=lora,
        checkpointing=checkpointing,
        autocast=autocast,
        device=device,
    )
    with stdout_to_stderr():
        workload = load_for_training(model, recipe)
        if recipe.has_slow_products:
            typer.echo(
                "warning: torch has no fast 16-bit matrix products on this CPU, "
                "so this may take 50 times as long as in float32",
                err=True,
            )
        with Console(stderr=True).status("Starting", refresh_per_second=2) as status:
            trial = run_trial(workload, recipe, seconds, dropout, limit, announce=status.update)
    emit(trial, json, html)
    if not trial.agrees:
        fail("the accelerated model's results differ from the original's")
