"""Write docs/benchmarks.md and its plot from the saved output of `nonlin bench SUITE --json`."""

import argparse
import json
from collections.abc import Sequence
from html import escape
from pathlib import Path

from nonlin.bench import SUITES
from nonlin.bench.plot import lead_figure, peak_figure
from nonlin.bench.report import shared_labels, targets_table
from nonlin.bench.result import FASTER_PEER, SuiteResult
from nonlin.bench.suite import Cell
from nonlin.bench.wording import describe, label_text, quantity
from nonlin.display import Table
from nonlin.display.markdown import markdown

# Cells that differ only in these labels stand side by side, as far as there is room.
ACROSS = ("pass", "measure", "size")
MOST_COLUMNS = 6

METHOD = """\
- Contenders run on the same tensors and take turns, in a new order each round, after a warm-up.
  A time is the median of at least five rounds. Cells within a few percent of 1 are ties.
- Inputs are standard normal. The sizes near 1e5, 1e6 and 1e7 are 97, 971 and 9701 rows of 1031.
  `fwd+bwd` is the forward pass and `torch.autograd.grad`, with a dense incoming gradient.
  `fwd with grad` is the forward pass alone, recorded for backward.
- `eager` is torch's own function or, where it has none, the formula as a user would write it.
- `compile` is that function under `torch.compile(fullgraph=True)`, compiled before the timing for
  the threads and vectors in use. Falling back to eager is an error. One dynamic graph serves all
  sizes from 2^15 up; `--static` builds one for each shape. Smaller sizes, and the suites
  `layouts`, `rows`, `short-rows`, `learned` and `feed-forward`, always get static graphs.
- A copy is given twice. `clone` allocates its result, as every contender does. `warm copy` writes
  into a buffer that is already mapped, and so pays for no page faults.
- Everyone shares one allocator, settled before each cell. nonlin asks Linux for huge pages for
  large results and torch by default does not, which is part of the gap on the largest tensors.
  `THP_MEM_ALLOC_ENABLE=1` has torch ask for them too. The suite `warm` shows what remains
  when glibc keeps freed blocks of any size, and no one meets a fresh page.
- `onnxruntime` and `jax` run on their own threads, so in that suite each turn starts after a pause
  in which the other pools go idle. ONNX Runtime reuses its output memory.
- No cell is dropped or rerun alone. On a virtual machine, a few show a disturbance: every
  contender takes a multiple of about 8 ms for a second, or fresh huge pages are several times
  slower to fill than in the neighbouring cells, as when the guest has handed its free huge pages
  back to the host. Different cells are hit in each run.
- `limit` is the time that the threads take for as many multiply-adds, on registers alone, as
  eager's matrix products have. So its multiple of nonlin's time is nonlin's share of the limit.
  Where eager is near that limit, it bounds the speed-up of whole models.
- `openvino` and `onnxruntime` run one ONNX export in float32. Both must agree with eager.
- The suites of whole models are published without torch.compile.
- Held and peak memory are what torch's allocator hands out in a training step, the result
  included. `leaks` reads the resident size of a new process.
"""

COMMANDS = """\
```sh
nonlin bench                                # the headline; the first run also compiles
nonlin bench rows calls --html bench.html   # suites by name, or "all"
nonlin bench catalogue --functions gelu --sizes 2^20,1e7 --dtypes float16 --threads 1
ATEN_CPU_CAPABILITY=avx2 nonlin bench       # AVX2 for nonlin and torch alike

mkdir -p results                            # this page
for suite in {suites}; do
    nonlin bench $suite --json > results/$suite.json
done
python tools/benchmark_page.py results/*.json
```

`torch.compile` needs a C++ compiler; `--no-compile` leaves it out. `pip install ".[bench,plots]"`
brings ONNX Runtime and matplotlib. OpenVINO and JAX join in if they are installed.
"""


def load(files: Sequence[Path]) -> tuple[dict[str, list[str]], list[SuiteResult]]:
    """Each fact about the machine, with the values it took, and the suites in their usual order."""
    machine: dict[str, list[str]] = {}
    results: dict[str, SuiteResult] = {}
    for file in files:
        try:
            saved = json.loads(file.read_text(encoding="utf-8"))
            found = [SuiteResult.from_dict(*each) for each in saved["suites"].items()]
            facts = saved["machine"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise SystemExit(f"{file} is not output of `nonlin bench --json`: {error!r}") from None
        for name, value in facts.items():
            machine[name] = list(dict.fromkeys([*machine.get(name, []), value]))
        for result in found:
            if results.setdefault(result.name, result) is not result:
                raise SystemExit(f"{file} holds the suite {result.name}, as an earlier file does")
    return machine, [
        results[name] for name in dict.fromkeys([*SUITES, *results]) if name in results
    ]


def overview(results: Sequence[SuiteResult]) -> Table:
    rows = []
    for result in results:
        means = result.means()
        lead = means[-1].ratios.get(FASTER_PEER) if means else None
        race = [quantity(lead, "x"), len(result.losses())] if lead else [None, None]
        rows.append([result.name, result.description, len(result.cells), *race])
    note = "Speed-up: over the faster peer in each timed cell, as a geometric mean."
    return Table(
        "Suites", ["suite", "what it measures", "cells", "speed-up", "losses"], rows, [note]
    )


def every_cell(result: SuiteResult) -> Table:
    """Related cells side by side, each as the baseline's value and the others' multiples of it."""
    values, varying = result.label_values(), result.varying_labels()
    across, columns = [], 1
    for name in ACROSS:
        if name in varying and columns * len(values[name]) <= MOST_COLUMNS:
            across.append(name)
            columns *= len(values[name])
    down = [name for name in varying if name not in across]

    def key(cell: Cell, names: list[str]) -> tuple[str, ...]:
        return tuple(label_text(cell.labels.get(name, "")) for name in names)

    grid: dict[tuple[str, ...], dict[tuple[str, ...], str]] = {}
    for cell in result.cells:
        grid.setdefault(key(cell, down), {})[key(cell, across)] = entry(result, cell)
    heads = list(dict.fromkeys(key(cell, across) for cell in result.cells))
    rows = [[*labels, *map(row.get, heads)] for labels, row in grid.items()]
    notes = [legend(result)]
    if shared := shared_labels(result):
        notes.append(f"Every cell: {describe(shared)}.")
    return Table(result.name, [*down, *(", ".join(head) for head in heads)], rows, notes)


def entry(result: SuiteResult, cell: Cell) -> str:
    ratios = result.ratios(cell)
    if not ratios:
        return " / ".join(quantity(value, cell.unit) for value in cell.values.values())
    others = [name for name in result.contenders() if name != result.baseline]
    multiples = " / ".join(f"{ratios[name]:.2f}" if name in ratios else "-" for name in others)
    own = quantity(cell.values[str(result.baseline)], cell.unit)
    return f"{own}: {multiples.rstrip(' /-')}{' ▼' if cell.is_loss else ''}"


def legend(result: SuiteResult) -> str:
    others = " / ".join(name for name in result.contenders() if name != result.baseline)
    if result.baseline is None:
        return f"Each cell: {others}."
    return f"Each cell: {result.baseline}, then as multiples of it {others}."


def page(machine: dict[str, list[str]], results: Sequence[SuiteResult], plot: str) -> str:
    facts = Table("", ["", ""], [[name, "; ".join(each)] for name, each in machine.items()])
    verdicts = [verdict for result in results for verdict in result.verdicts]
    parts = [
        "# Benchmarks",
        "`nonlin bench` times nonlin against its peers and holds it to speed targets. "
        f"On the machine below it meets {sum(v.met for v in verdicts)} of {len(verdicts)}.",
        plot,
        "## Suites",
        markdown(overview(results)),
        "## Targets",
        markdown(targets_table(results)),
        "## Machine",
        markdown(facts),
        "## Method",
        METHOD.strip(),
        "## Running it",
        COMMANDS.format(suites=" ".join(result.name for result in results)).strip(),
        "## Every cell",
        "Under each table is what its multiples are of. ▼ marks a loss to a peer.",
        *(
            f"<details><summary>{escape(result.name)}</summary>\n\n"
            f"{markdown(every_cell(result))}\n\n</details>"
            for result in results
        ),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--docs", type=Path, default=Path(__file__).parents[1] / "docs")
    options = parser.parse_args(arguments)
    machine, results = load(options.files)
    plots = []
    for file, figure_of in (("steps.svg", peak_figure), ("benchmarks.svg", lead_figure)):
        if figure := next(filter(None, map(figure_of, results)), None):
            (options.docs / file).write_text(figure.svg(), encoding="utf-8")
            plots += f"![{figure.title}]({file})", f"{figure.title.capitalize()}. {figure.caption}"
    plot = "\n\n".join(plots)
    (options.docs / "benchmarks.md").write_text(page(machine, results, plot), encoding="utf-8")


if __name__ == "__main__":
    main()
