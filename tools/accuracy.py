"""Sweep float32 inputs, and print each function's worst error beside torch's as Markdown.

python tools/accuracy.py gelu silu         # all 2^32 inputs
python tools/accuracy.py --stride 257      # every 257th input, for the whole catalogue

The exit status is 1 if any function breaks the accuracy contract.
"""

import functools
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import track

from nonlin.activations.accuracy import Contract, WorstError, bit_patterns, without

# The references belong to the tests, and share no code with nonlin.
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.catalogue import DEFAULT_CASES, PLAIN_FORMULAS, Case, gradient

CASES = {case.name: case for case in DEFAULT_CASES}
PATTERNS = 2**32
CHUNK = 2**15  # Small enough for its float64 temporaries to stay in the cache.
CHUNKS_IN_A_TASK = 64

# The worst errors of nonlin's value, torch's value, nonlin's derivative and torch's derivative.
Errors = list[WorstError]

HEADER = """\
| function | value, ulp | torch | share of bound | torch \
| derivative, ulp | torch | share of bound | torch |
| --- | ---: | ---: | ---: | ---: | ---: | ---: | ---: | ---: |"""


def measure(case: Case, x: torch.Tensor) -> Errors:
    value, first, second = case.exact(x)
    of_value = Contract("value", x, value, first)
    of_derivative = Contract("derivative", x, first, second)
    return [
        of_value.worst_error(case(x)),
        of_value.worst_error(case.peer(x)),
        of_derivative.worst_error(case.derivative(x)).merge(
            of_derivative.worst_error(gradient(case, x))
        ),
        of_derivative.worst_error(gradient(case.peer, x)),
    ]


def merge(first: Errors, second: Errors) -> Errors:
    return [one.merge(other) for one, other in zip(first, second, strict=True)]


def sweep(case: Case, patterns: range) -> Errors:
    errors = [WorstError(0.0, 0.0, 0.0, 0.0)] * 4
    for chunk in split(patterns, CHUNK):
        x = without(bit_patterns(torch.float32, chunk.start, chunk.stop, chunk.step), case.kinks)
        if len(x):
            errors = merge(errors, measure(case, x))
    return errors


def split(patterns: range, size: int) -> list[range]:
    return [patterns[start : start + size] for start in range(0, len(patterns), size)]


def figure(number: float) -> str:
    if number > 1e100:  # The distance of a NaN from any number.
        return "NaN"
    return f"{number:.2f}" if number < 100 else f"{number:.0e}".replace("e+0", "e").replace("+", "")


def row(name: str, errors: Errors) -> str:
    cells = [name + ("\\*" if name in PLAIN_FORMULAS else "")]
    for ours, torchs in (errors[:2], errors[2:]):
        cells += [figure(number) for number in (ours.ulps, torchs.ulps, ours.share, torchs.share)]
    return f"| {' | '.join(cells)} |"


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Functions; all by default.")] = None,
    stride: Annotated[int, typer.Option(min=1, help="Take every Nth input; choose N odd.")] = 1,
    jobs: Annotated[int, typer.Option(min=1, help="Processes.")] = os.cpu_count() or 1,
) -> None:
    """Print each function's worst float32 error, beside torch's."""
    if unknown := set(names or ()) - set(CASES):
        raise typer.BadParameter(f"no {', '.join(unknown)} among {', '.join(CASES)}")
    console = Console(stderr=True)
    tasks = split(range(0, PATTERNS, stride), CHUNK * CHUNKS_IN_A_TASK)
    context = multiprocessing.get_context("spawn")
    broken = False
    print(HEADER)
    with ProcessPoolExecutor(jobs, context, torch.set_num_threads, (1,)) as pool:
        for name in names or CASES:
            results = pool.map(functools.partial(sweep, CASES[name]), tasks)
            progress = track(results, name, len(tasks), console=console, transient=True)
            errors = functools.reduce(merge, progress)
            print(row(name, errors), flush=True)
            for quantity, worst in (("value", errors[0]), ("derivative", errors[2])):
                if worst.share > 1:
                    console.print(f"{name}'s {quantity} breaks the bound at {worst.share_input!r}")
                    broken = True
    raise typer.Exit(int(broken))


if __name__ == "__main__":
    typer.run(main)
