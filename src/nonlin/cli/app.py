"""The `nonlin` command and its subcommands."""

from collections.abc import Callable
from typing import Annotated

import typer

from nonlin import __version__
from nonlin.cli.accelerate import accelerate
from nonlin.cli.bench import bench
from nonlin.cli.compare import compare
from nonlin.cli.diagnose import diagnose
from nonlin.cli.output import with_plain_errors
from nonlin.cli.search import search
from nonlin.cli.show import show

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

_COMMANDS: list[Callable[..., None]] = [accelerate, diagnose, compare, search, show, bench]
for command in _COMMANDS:
    app.command()(with_plain_errors(command))


def _print_version(is_given: bool) -> None:
    if is_given:
        typer.echo(f"nonlin {__version__}")
        raise typer.Exit


VersionOption = Annotated[
    bool, typer.Option("--version", help="Print the version.", callback=_print_version)
]


@app.callback()
def main(version: VersionOption = False) -> None:
    """Activation functions for PyTorch: accurate, fused and fast."""
