"""The options that `nonlin compare` and `nonlin search` share, and resuming an interrupted run."""

import hashlib
import os
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from nonlin.cli.output import emit
from nonlin.display import Report


def _table(help: str, metavar: str) -> Any:
    return Option(help=help, metavar=metavar, rich_help_panel="Tables")


def _text(help: str) -> Any:
    return Option(help=help, rich_help_panel="Text")


Data = Annotated[
    Path | None,
    typer.Argument(
        metavar="[FILE]",
        help="A CSV, TSV or Parquet table, or a text. Without one, two bundled spirals.",
    ),
]
Seeds = Annotated[int | None, Option(help="Runs at each learning rate: 10, or 5 for text.")]
Lrs = Annotated[str | None, Option(metavar="RATES", help="Learning rates to try: 0.001,0.01,0.1.")]
Steps = Annotated[int | None, Option(help="Steps in a run: 500, or 200 for text.")]
Batch = Annotated[int | None, Option(help="Samples in a step: 32, or 16 for text.")]
Encoding = Annotated[str | None, Option(help="The file's encoding, if it is not UTF-8.")]
Store = Annotated[Path | None, Option(metavar="FILE", help="Keep every run in this SQLite file.")]
Jobs = Annotated[int | None, Option(help="Worker processes.")]
Target = Annotated[str | None, _table("The column to predict.", "COLUMN")]
Hidden = Annotated[str | None, _table("The hidden widths: 64,64.", "WIDTHS")]
Kind = Annotated[str | None, _table("classification or regression. Default: inferred.", "KIND")]
Metric = Annotated[
    str | None, _table("For classes: accuracy, balanced_accuracy or log_loss.", "NAME")
]
Categorical = Annotated[list[str] | None, _table("Read as categories. Repeatable.", "COLUMN")]
Numeric = Annotated[
    list[str] | None, _table("Keep even if it looks like an ID. Repeatable.", "COLUMN")
]
Group = Annotated[str | None, _table("Keep each group on one side of the split.", "COLUMN")]
Time = Annotated[str | None, _table("Train on the earliest rows, test on the last.", "COLUMN")]
Ignore = Annotated[list[str] | None, _table("Leave out. Repeatable.", "COLUMN")]
Width = Annotated[int | None, _text("The transformer's width: 48.")]
Layers = Annotated[int | None, _text("The number of layers: 2.")]
Context = Annotated[int | None, _text("The context length in characters: 32.")]


def run_study(study: Callable[..., Report], arguments: dict[str, Any]) -> None:
    """Call `study` with the arguments that the user gave, and print its report."""
    given = {name: value for name, value in arguments.items() if value not in (None, [], ())}
    json, html = given.pop("json"), given.pop("html", None)
    for name, kind in (("lrs", float), ("hidden", int)):
        if name in given:
            given[name] = _numbers(name, given[name], kind)
    scratch = None if "store" in given else _scratch_store(study.__name__, given)
    try:
        report = study(**{"store": scratch, **given})
    except KeyboardInterrupt:
        if scratch or "store" in given:
            typer.echo("Interrupted. Run the same command to resume.", err=True)
        raise typer.Exit(130) from None
    emit(report, json, html)
    if scratch:
        scratch.unlink(missing_ok=True)


def _numbers(name: str, text: str, kind: type) -> list[Any]:
    try:
        return [kind(part) for part in text.split(",")]
    except ValueError:
        raise ValueError(f"--{name} takes numbers with commas between them, got {text!r}") from None


def _scratch_store(command: str, given: dict[str, Any]) -> Path | None:
    """A store in the user's cache, keyed by the command and its data. None if not writable."""
    stat = given["data"].stat() if "data" in given else None
    what = {name: value for name, value in given.items() if name != "jobs"}
    key = version("nonlin"), command, what, stat and (stat.st_ino, stat.st_size, stat.st_mtime_ns)
    if "storage" in given:  # Workers on one machine would share the file.
        return None
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "nonlin")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return None
    name = hashlib.sha256(ascii(key).encode()).hexdigest()[:20]
    return folder / f"{name}.sqlite" if os.access(folder, os.W_OK) else None
