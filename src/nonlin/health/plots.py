"""Plots of a diagnosis: gradient norms by depth, input histograms, and history."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from nonlin.display import Figure
from nonlin.health import histogram
from nonlin.health.findings import Finding
from nonlin.health.layer import Layer

_COLUMNS, _MAX_PANELS = 4, 64
_BLUE, _RED, _INK = "#3b78b5", "#c8452f", "#222222"

# The (step, value) points of each statistic and layer.
type History = Mapping[str, Mapping[str, Sequence[tuple[int, float]]]]


def over_time(history: History, findings: Sequence[Finding]) -> list[Figure]:
    if not any(len(points) > 1 for layers in history.values() for points in layers.values()):
        return []
    flagged = _flagged(findings)
    caption = "A line for each layer, darker with depth. Red marks a finding."
    size = (10, 2 * math.ceil(len(history) / 3))
    return [Figure("Statistics over time", partial(_draw_history, history, flagged), caption, size)]


def figures(layers: Sequence[Layer], findings: Sequence[Finding]) -> list[Figure]:
    flagged = _flagged(findings)
    made = []
    if any(layer.gradient_norm for layer in layers):
        caption = "The norm of the gradient at each activation's output. Red marks a finding."
        draw = partial(_draw_gradients, layers, flagged)
        made.append(Figure("Gradient size by depth", draw, caption, (10, 3)))
    if drawn := _chosen(layers, flagged):
        caption = "The shaded area is the histogram of the inputs. The line is the activation."
        if len(drawn) < len(layers):
            caption += f" Shown are {len(drawn)} of {len(layers)} layers."
        size = (10, 1.7 * math.ceil(len(drawn) / _COLUMNS))
        draw = partial(_draw_inputs, drawn, flagged)
        made.append(Figure("Inputs over each activation", draw, caption, size))
    return made


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"…{text[1 - length :]}"


def _flagged(findings: Sequence[Finding]) -> set[str]:
    return {finding.layer for finding in findings if finding.severity != "info"}


def _chosen(layers: Sequence[Layer], flagged: set[str]) -> list[Layer]:
    """The layers to plot. Of very many: the first with findings, and evenly spaced others."""
    finite = [layer for layer in layers if math.isfinite(layer.input_rms)]
    if len(finite) <= _MAX_PANELS:
        return finite
    marked = [index for index, layer in enumerate(finite) if layer.name in flagged][:16]
    spread = np.linspace(0, len(finite) - 1, _MAX_PANELS - len(marked)).round().astype(int)
    return [finite[index] for index in sorted({*marked, *spread})]


def _draw_history(history: History, flagged: set[str], figure: Any) -> None:
    for index, (name, layers) in enumerate(history.items(), 1):
        axes = figure.add_subplot(math.ceil(len(history) / 3), 3, index)
        is_size = name in ("input_std", "output_rms", "gradient_norm")
        for depth, (layer, points) in enumerate(layers.items(), 1):
            steps, values = np.array(points, dtype=float).T
            with np.errstate(all="ignore"):
                values = np.log10(values) if is_size else values
            colour, alpha = (
                (_RED, 1) if layer in flagged else (_BLUE, 0.25 + 0.75 * depth / len(layers))
            )
            values[~(np.abs(values) < 1e100)] = math.nan
            axes.plot(steps, values, ".-", color=colour, alpha=alpha, linewidth=1, markersize=3)
        axes.set_title(f"log₁₀ {name}" if is_size else name, fontsize=9)
        axes.set_xlabel("step")
        axes.locator_params(axis="x", integer=True, nbins=4)
        axes.grid(axis="y")


def _draw_gradients(layers: Sequence[Layer], flagged: set[str], figure: Any) -> None:
    axes = figure.subplots()
    depths = np.arange(1, len(layers) + 1)
    powers = np.log10([layer.gradient_norm or math.nan for layer in layers])
    axes.plot(depths, powers, color=_BLUE, linewidth=1)
    colours = [_RED if layer.name in flagged else _BLUE for layer in layers]
    axes.scatter(depths, powers, c=colours, s=18, zorder=3)
    axes.set_ylim(math.floor(np.nanmin(powers) - 0.2), math.ceil(np.nanmax(powers) + 0.2))
    axes.set(xlabel="activation, in execution order", ylabel="gradient norm")
    axes.set_xlim(0.5, len(layers) + 0.5)
    axes.locator_params(integer=True, min_n_ticks=1)
    axes.yaxis.set_major_formatter("1e{x:.0f}")
    axes.grid(axis="y")


def _draw_inputs(layers: Sequence[Layer], flagged: set[str], figure: Any) -> None:
    rows = math.ceil(len(layers) / _COLUMNS)
    # A layout engine would take longer than all the drawing.
    figure.set_layout_engine("none")
    margin = 0.17 / rows
    grid = figure.add_gridspec(
        rows, _COLUMNS, left=0.06, right=0.98, bottom=margin, top=1 - 1.4 * margin
    )
    grid.update(wspace=0.32, hspace=0.75)
    for place, layer in zip(grid, layers, strict=False):
        _draw_layer(figure.add_subplot(place), layer, _RED if layer.name in flagged else _BLUE)


def _draw_layer(axes: Any, layer: Layer, colour: str) -> None:
    # The bend near zero is always in view.
    low, high = min(layer.input_quantiles[0], -3), max(layer.input_quantiles[-1], 3)
    edges = np.linspace(low - 0.1 * (high - low), high + 0.1 * (high - low), 61)
    shares = histogram.shares_between(layer.site.sums["histogram"], edges)
    heights = 0.95 * shares / (shares.max() or 1)
    axes.stairs(
        heights, edges, fill=True, alpha=0.45, color=colour, transform=axes.get_xaxis_transform()
    )
    x = np.linspace(edges[0], edges[-1], 241)
    y = layer.site.curve.typical()(x)
    axes.plot(x, np.where(np.abs(y) < 1e100, y, math.nan), color=_INK, linewidth=1.2)
    axes.set_xlim(edges[0], edges[-1])
    title = f"{shortened(layer.name, 34)}\n{shortened(layer.activation, 34)}"
    axes.set_title(title, fontsize=8, color=_INK if colour == _BLUE else colour)
    axes.locator_params(nbins=3)
    axes.tick_params(labelsize=7)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
