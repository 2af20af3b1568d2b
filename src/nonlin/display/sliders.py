"""Plots with sliders, as HTML. All curves are precomputed, and the sliders select one."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

import numpy as np

from nonlin.display.curves import Frame

_WIDTH, _HEIGHT = 480, 280

# Include once in a page, after its plots.
ASSETS = """<style>
form svg { width: 32rem; }
form text { fill: currentColor; font-size: 13px; }
form path { fill: none; stroke: #8888; }
form path[data-curves] { stroke: #2a7de1; stroke-width: 2.5; stroke-linejoin: round; }
form label { display: inline-flex; gap: 0.5rem; margin-left: 3rem; }
form output { min-width: 4rem; }
</style>
<script>
for (const form of document.forms) form.oninput = () => {
  let chosen = 0;
  for (const slider of form.querySelectorAll("input")) {
    const stops = slider.dataset.stops.split("|");
    slider.nextElementSibling.textContent = slider.ariaValueText = stops[slider.value];
    chosen = chosen * stops.length + slider.valueAsNumber;
  }
  const paths = [...form.querySelectorAll("path[data-curves]")];
  for (const path of paths) path.setAttribute("d", path.dataset.curves.split("|")[chosen]);
  form.querySelector("p").hidden = paths.some(path => path.getAttribute("d"));
};
</script>"""


@dataclass(frozen=True)
class Slider:
    name: str
    stops: Sequence[float]
    start: float


def with_sliders(plots: Sequence[tuple[Frame, np.ndarray]], sliders: Sequence[Slider]) -> str:
    """Each plot has one row of samples for each combination of stops, in row-major order."""
    first = 0
    for slider in sliders:
        first = first * len(slider.stops) + slider.stops.index(slider.start)
    return "\n".join(
        [
            '<form autocomplete="off">',
            *(_plot(frame, curves, first) for frame, curves in plots),
            f"<div>{''.join(map(_slider, sliders))}</div>",
            "<p hidden>With these values the function is undefined or out of view.</p>",
            "</form>",
        ]
    )


def _slider(slider: Slider) -> str:
    stops = "|".join(f"{stop:.4g}" for stop in slider.stops)
    return (
        f'<label>{escape(slider.name)}<input type="range" max="{len(slider.stops) - 1}" '
        f'value="{slider.stops.index(slider.start)}" data-stops="{stops}">'
        f"<output>{slider.start:.4g}</output></label>"
    )


def _plot(frame: Frame, curves: np.ndarray, first: int) -> str:
    paths = [_path(frame, y) for y in curves]
    zero = _HEIGHT * (1 - frame.zero)
    heights = {0: frame.high, _HEIGHT: frame.low} | ({zero: 0} if 14 < zero < _HEIGHT - 14 else {})
    across = {0: -frame.span, _WIDTH // 2: 0, _WIDTH: frame.span}
    labels = [
        _text(_WIDTH // 2, -10, "middle", frame.title),
        *(_text(-8, place + 4, "end", f"{y:.3g}") for place, y in heights.items()),
        *(_text(place, _HEIGHT + 20, "middle", f"{x:g}") for place, x in across.items()),
    ]
    return (
        f'<svg viewBox="-52 -28 {_WIDTH + 72} {_HEIGHT + 56}" role="img" '
        f'aria-label="{escape(frame.title)}">{"".join(labels)}'
        f'<path d="M0 0H{_WIDTH}V{_HEIGHT}H0ZM0 {zero:.1f}H{_WIDTH}M{_WIDTH // 2} 0V{_HEIGHT}"/>'
        f'<path d="{paths[first]}" data-curves="{"|".join(paths)}"/></svg>'
    )


def _text(x: float, y: float, anchor: str, text: str) -> str:
    return f'<text x="{x}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _path(frame: Frame, y: np.ndarray) -> str:
    return "".join(
        "M" + " ".join(f"{across:g},{_HEIGHT - up:.1f}" for across, up in stroke.tolist())
        for stroke in frame.strokes(y, _WIDTH, _HEIGHT)
    )
