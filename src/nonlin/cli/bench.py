"""`nonlin bench`."""

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from nonlin.cli.output import HtmlOption, JsonOption, emit, stdout_to_stderr

if TYPE_CHECKING:
    from nonlin.bench.suite import Case, Suite

Repeated = list[str] | None

SuitesArgument = Annotated[
    Repeated,
    typer.Argument(
        metavar="SUITE", help="Such as steps, models or rows, or all. Default: headline."
    ),
]
FunctionsOption = Annotated[
    Repeated, typer.Option("--functions", metavar="NAMES", help="Only these, such as gelu,silu.")
]
SizesOption = Annotated[
    Repeated, typer.Option("--sizes", metavar="COUNTS", help="Elements, such as 1000,2^20,1e7.")
]
DtypesOption = Annotated[
    Repeated, typer.Option("--dtypes", metavar="NAMES", help="Such as float32,bfloat16.")
]
ThreadsOption = Annotated[
    Repeated, typer.Option("--threads", metavar="COUNTS", help="Such as 1,8. Default: torch's.")
]
CompileOption = Annotated[
    bool, typer.Option(help="Include torch.compile, which needs a C++ compiler.")
]
StaticOption = Annotated[
    bool, typer.Option("--static", help="Have torch.compile build a graph for each shape.")
]
SecondsOption = Annotated[float, typer.Option(help="The least time to spend timing each case.")]


def bench(
    suites: SuitesArgument = None,
    functions: FunctionsOption = None,
    sizes: SizesOption = None,
    dtypes: DtypesOption = None,
    threads: ThreadsOption = None,
    compile: CompileOption = True,
    static: StaticOption = False,
    seconds: SecondsOption = 0.3,
    json: JsonOption = False,
    html: HtmlOption = None,
) -> None:
    """Time nonlin against torch eager, torch.compile and a plain copy."""
    from nonlin.bench import Options, run

    options = Options(
        functions=_items(functions),
        sizes=[parse_count(size) for size in _items(sizes)],
        dtypes=_items(dtypes),
        threads=[parse_count(count) for count in _items(threads)],
        compile=compile,
        static=static,
        seconds=seconds,
    )
    with stdout_to_stderr():
        report = run(_items(suites), options, track=_with_progress)
    emit(report, json, html)


def parse_count(text: str) -> int:
    """A whole number written as 65536, 2^16 or 1e6."""
    match = re.fullmatch(r"(\d+)(?:(\^|e)(\d\d?))?", text)
    if match is None:
        raise ValueError(f"cannot read {text!r} as a count; write it like 65536, 2^16 or 1e6")
    number, exponent = int(match[1]), int(match[3] or 0)
    return number**exponent if match[2] == "^" else number * 10**exponent


def _items(values: Repeated) -> list[str]:
    """An option's values, whether it was repeated or given a list with commas."""
    items = (item.strip() for value in values or [] for item in value.split(","))
    return list(dict.fromkeys(items))


def _with_progress(suite: "Suite", cases: Sequence["Case"]) -> Iterator["Case"]:
    from nonlin.bench.wording import describe

    console = Console(stderr=True)
    if not console.is_interactive:
        for number, case in enumerate(cases, start=1):
            typer.echo(f"{suite.name} {number}/{len(cases)}: {describe(case.labels)}", err=True)
            yield case
        return
    columns = (suite.name, BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}"))
    # The bar is redrawn only between cases: a thread that did it would disturb the timings.
    with Progress(*columns, console=console, auto_refresh=False, transient=True) as progress:
        task = progress.add_task("", total=len(cases))
        for done, case in enumerate(cases):
            progress.update(task, completed=done, description=describe(case.labels), refresh=True)
            yield case
