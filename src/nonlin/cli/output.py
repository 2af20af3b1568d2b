"""Printing reports and errors, and the --json and --html options."""

import functools
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, redirect_stdout
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from rich.console import Console

from nonlin.display import Report
from nonlin.display.report import check_is_no_input
from nonlin.display.table import printable

# What the library raises for a bad name or value, an unreadable file and a missing package.
USER_ERRORS = (ValueError, OSError, ImportError)
_SQLITE_URL = re.compile(r"sqlite[+\w]*:///([^?]+)")


def fail(message: str) -> NoReturn:
    """Print one line to stderr, and exit with status 1."""
    typer.echo(f"error: {printable(' '.join(message.split()))}", err=True)
    raise typer.Exit(1)


def with_plain_errors[**P](command: Callable[P, None]) -> Callable[P, None]:
    """Turn a command's user errors into one line. Anything else is a bug, with a traceback."""

    @functools.wraps(command)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            _protect_inputs(kwargs)
            command(*args, **kwargs)
        except BrokenPipeError:
            raise  # The pipe was closed, as by `head`. typer exits quietly.
        except USER_ERRORS as error:
            fail(str(error) or type(error).__name__)

    return guarded


def _protect_inputs(arguments: dict[str, Any]) -> None:
    """Refuse an --html path that would overwrite an input."""
    if (html := arguments.get("html")) is None:
        return
    given = [value for name, value in arguments.items() if name != "html"]
    # An SQLite database may be given as a URL.
    urls = [_SQLITE_URL.match(each) for each in given if isinstance(each, str)]
    paths = [*(each for each in given if isinstance(each, Path)), *(url[1] for url in urls if url)]
    check_is_no_input(html, paths)
    # Not every input is an argument: a model is read from a folder's files, or from a module.
    if html.is_file() and html.stat().st_size and not _is_html(html):
        raise ValueError(f"--html would overwrite {html}, which is not HTML. Use another name.")


def _is_html(path: Path) -> bool:
    with path.open("rb") as file:
        return path.resolve().suffix.lower() in (".html", ".htm") or file.read(9) == b"<!DOCTYPE"


def stdout_to_stderr() -> AbstractContextManager[object]:
    """Wrap code that may print, such as a user's model, to keep stdout for the report alone."""
    return redirect_stdout(sys.stderr)


def _check_destination(path: Path | None) -> Path | None:
    """Refuse a path that cannot be written, before the work starts."""
    if path is not None and path.is_dir():
        fail(f"--html needs a file name, but {path} is a folder")
    if path is not None and not path.parent.is_dir():
        fail(f"cannot write {path}: there is no folder {path.parent}")
    return path


JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")]
HtmlOption = Annotated[
    Path | None,
    typer.Option(
        "--html",
        metavar="FILE",
        help="Also save the report as an HTML page.",
        callback=_check_destination,
    ),
]


def emit(report: Report, json: bool = False, html: Path | None = None) -> None:
    """Print a report as tables or JSON, and save its page if asked."""
    if json:
        typer.echo(report.to_json())
    elif sys.stdout.isatty():
        Console().print(report)
    else:
        typer.echo(str(report))
    if html is not None:
        html.write_text(report.to_html(), encoding="utf-8")
