"""Activations and their derivatives, sampled for a terminal, a figure or a page with sliders."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from nonlin.atlas.subject import Subject
from nonlin.display import Figure
from nonlin.display.curves import COLOURS, Frame, coloured, side_by_side
from nonlin.display.sliders import Slider, with_sliders
from nonlin.display.table import printable

_TITLES = ("f(x)", "f′(x)")
_SAMPLES = 241
# For each number of sliders, the multiples of a parameter's value at which a slider stops. The page
# holds a curve for every combination.
_MULTIPLES = {
    1: (0, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.25, 1.5, 2, 3, 5, 10, 20, 50),
    2: (-2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2),
    3: (-1, 0, 1, 2),
    4: (0, 1, 2),
}
MAX_SLIDERS = max(_MULTIPLES)
# On one pair of axes.
MAX_CURVES = len(COLOURS)


def in_terminal(subjects: Sequence[Subject], span: float) -> str:
    legend = map(coloured, _labels(subjects), itertools.count()) if len(subjects) > 1 else ()
    return "\n".join([side_by_side(_framed(subjects, span)), *legend])


def in_figure(subjects: Sequence[Subject], span: float) -> Figure:
    def draw(figure: Any) -> None:
        x = np.linspace(-span, span, _SAMPLES)
        for axes, (frame, y) in zip(figure.subplots(1, 2), _framed(subjects, span), strict=True):
            margin = 0.03 * (frame.high - frame.low)
            axes.set(title=frame.title, xlabel="x", xlim=(-span, span))
            axes.set_ylim(frame.low - margin, frame.high + margin)
            axes.grid()
            lines = axes.plot(x, np.where(np.abs(y) <= 1e300, y, np.nan).T)
            # Dashes keep a curve visible under another that coincides with it.
            for line, style in zip(lines, itertools.cycle(["-", "--", "-.", ":"])):
                line.set_linestyle(style)
        labels = _labels(subjects)
        columns = min(4, 110 // (max(map(len, labels)) + 8))
        figure.legend(lines, labels, loc="outside lower center", ncols=columns)

    return Figure("Values and derivatives", draw, size=(10, 4.4))


def _framed(subjects: Sequence[Subject], span: float) -> list[tuple[Frame, np.ndarray]]:
    """The values and then the derivatives, each in a frame that shows all the curves."""
    framed = []
    for title, y in zip(_TITLES, np.stack([_sample(s, span) for s in subjects], 1), strict=True):
        own = [Frame.around(title, span, each) for each in y]
        low, high = min(each.low for each in own), max(each.high for each in own)
        framed.append((Frame(title, span, low, high), y))
    return framed


def _labels(subjects: Sequence[Subject]) -> list[str]:
    names = [printable(" ".join(subject.name.split())) for subject in subjects]
    return [f"{n}  {name[:75]}{'…' * (len(name) > 75)}" for n, name in enumerate(names, 1)]


def in_page(subject: Subject, span: float) -> str:
    names = list(subject.values)[:MAX_SLIDERS]
    sliders = [_slider(subject, name, len(names), span) for name in names]
    settings = itertools.product(*(slider.stops for slider in sliders))
    curves = np.stack(
        [_sample(subject.at(dict(zip(names, each, strict=True))), span) for each in settings], 1
    )
    frames = [
        Frame.around(title, span, y, centred=bool(sliders))
        for title, y in zip(_TITLES, _sample(subject, span), strict=True)
    ]
    return with_sliders(list(zip(frames, curves, strict=True)), sliders)


def _slider(subject: Subject, name: str, count: int, span: float) -> Slider:
    start = subject.values[name]
    # Every multiple of 0 is 0, so such a parameter gets stops on both sides of 0 instead.
    tried = [start * each for each in _MULTIPLES[count]] if start else _MULTIPLES[max(count, 2)]
    stops = {
        stop + 0.0 for stop in tried if np.isfinite(_sample(subject.at({name: stop}), span)).any()
    }
    return Slider(name, sorted({start, *stops}), start)


def _sample(subject: Subject, span: float) -> np.ndarray:
    """The values and the derivatives, with NaN wherever the function is undefined."""
    x = np.linspace(-span, span, _SAMPLES)
    try:
        values, derivatives = subject.value(x), subject.derivative(x)
    except ValueError:  # The activation rejects these parameters.
        return np.full((2, _SAMPLES), np.nan)
    return np.stack([values, np.where(np.isnan(values), np.nan, derivatives)])
