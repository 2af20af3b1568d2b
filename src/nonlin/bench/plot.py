"""A suite's cells as plots: how far nonlin is ahead of its peers, or behind them."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from nonlin.bench.result import SuiteResult
from nonlin.bench.steps import BOTH
from nonlin.bench.suite import PEAK, TRAINING, Cell
from nonlin.bench.wording import label_text
from nonlin.display import Figure

# These labels choose a dot's panel, colour and shape. The others name its row.
_PANEL, _COLOUR, _SHAPE = "pass", "size", "dtype"

_STEP_BARS = {
    "compile": ("torch.compile", "0.7"),
    "nonlin": ("nonlin.accelerate", "C0"),
    BOTH: ("both", "C2"),
}


def lead_figure(result: SuiteResult) -> Figure | None:
    """None for a suite that times no peer."""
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


def step_figure(result: SuiteResult) -> Figure:
    """The peak and the time of each training step, as shares of eager's."""
    height = 1.1 + 0.62 * len(result.label_values()["model"])
    caption = "With head, loss and gradients; without weights or an optimiser. Shorter is better."
    draw = functools.partial(_draw_steps, result.cells)
    return Figure("a training step, against eager", draw, caption, (9, height))


def _draw_steps(cells: Sequence[Cell], figure: Any) -> None:
    bar_height, legend = 0.26, {}
    panels = {PEAK: "peak memory, as a share of eager's", TRAINING: "time, as a share of eager's"}
    for axes, measure in zip(figure.subplots(1, 2, sharey=True), panels, strict=True):
        rows = [cell for cell in cells if cell.labels["measure"] == measure]
        for row, cell in enumerate(rows):
            names = [name for name in _STEP_BARS if name in cell.values]
            for index, name in enumerate(names):
                label, colour = _STEP_BARS[name]
                place = row + (index - (len(names) - 1) / 2) * bar_height
                legend[label] = axes.barh(
                    place, cell.ratios("eager")[name], bar_height, color=colour
                )
                axes.bar_label(legend[label], fmt="{:.2f}", padding=3)
        axes.axvline(1, color="0.8", linewidth=1, zorder=0)
        axes.set_yticks(range(len(rows)), [_text(cell, ["model"]) for cell in rows])
        axes.set(title=panels[measure], ylim=(len(rows) - 0.5, -0.5))
        axes.margins(x=0.13)
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=3)


def _text(cell: Cell, names: Sequence[str]) -> str:
    return ", ".join(label_text(cell.labels[name]) for name in names if name in cell.labels)
