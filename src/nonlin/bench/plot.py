"""A suite's cells as plots: how far nonlin is ahead of its peers, or behind them."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from nonlin.bench.result import SuiteResult
from nonlin.bench.suite import PEAK, Cell
from nonlin.bench.wording import label_text
from nonlin.display import Figure

# These labels choose a dot's panel, colour and shape. The others name its row.
_PANEL, _COLOUR, _SHAPE = "pass", "size", "dtype"


def lead_figure(result: SuiteResult) -> Figure | None:
    """None for a suite with no race against a peer."""
    cells = [cell for cell in result.cells if cell.unit == "s" and cell.lead is not None]
    if not cells:
        return None
    names = [name for name in result.varying_labels() if name not in (_PANEL, _COLOUR, _SHAPE)]
    rows = [_text(cell, names) for cell in cells]
    return Figure(
        f"{result.name}: speed-up over the faster peer",
        functools.partial(_draw, cells, rows),
        "One dot for each cell. Left of the line at 1, nonlin is slower.",
        size=(9, 1.6 + 0.28 * len(set(rows))),
    )


def _draw(cells: Sequence[Cell], rows: Sequence[str], figure: Any) -> None:
    panels, colours, shapes = (
        list(dict.fromkeys(_text(cell, [name]) for cell in cells))
        for name in (_PANEL, _COLOUR, _SHAPE)
    )
    order = list(dict.fromkeys(rows))
    all_axes = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)[0]
    markers = dict(zip(shapes, itertools.cycle("o^sD"), strict=False))
    legend = {}
    for cell, row in zip(cells, rows, strict=True):
        panel, colour, shape = (_text(cell, [name]) for name in (_PANEL, _COLOUR, _SHAPE))
        style = {"color": f"C{colours.index(colour)}", "marker": markers[shape], "alpha": 0.75}
        (dot,) = all_axes[panels.index(panel)].plot(cell.lead, order.index(row), ls="", **style)
        legend[_text(cell, [_COLOUR, _SHAPE])] = dot
    for axes, panel in zip(all_axes, panels, strict=True):
        axes.axvline(1, color="black", linewidth=1)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
        axes.set(title=panel, xlabel="times as fast as the faster peer")
        axes.set_yticks(range(len(order)), order)
        axes.set_ylim(len(order) - 0.5, -0.5)
        axes.grid()
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=3)


def peak_figure(result: SuiteResult) -> Figure | None:
    """The peak of each whole step, before and after. None for any other suite."""
    cells = [cell for cell in result.cells if cell.labels.get("measure") == PEAK]
    if result.name != "steps" or not cells:
        return None
    caption = "With head, loss and gradients; without weights or an optimiser."
    title = "peak memory of a training step"
    return Figure(title, functools.partial(_draw_peaks, cells), caption, (7, 0.9 + len(cells) / 2))


def _draw_peaks(cells: Sequence[Cell], figure: Any) -> None:
    axes = figure.subplots()
    for name, label, shift, colour in (
        ("eager", "eager", -0.2, "0.7"),
        ("nonlin", "accelerated", 0.2, "C0"),
    ):
        places = [row + shift for row in range(len(cells))]
        sizes = [cell.values[name] / 2**20 for cell in cells]
        axes.bar_label(axes.barh(places, sizes, 0.4, color=colour, label=label), fmt=" {:,.0f}")
    axes.set_yticks(range(len(cells)), [_text(cell, ["model"]) for cell in cells])
    axes.invert_yaxis()
    axes.set(xlabel="peak of a training step, MiB")
    axes.margins(x=0.1)
    axes.legend(loc="lower right")


def _text(cell: Cell, names: Sequence[str]) -> str:
    return ", ".join(label_text(cell.labels[name]) for name in names if name in cell.labels)
