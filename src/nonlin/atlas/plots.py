"""An activation and its slope, sampled for a terminal or for a page with sliders."""

import itertools

import numpy as np

from nonlin.atlas.subject import Subject
from nonlin.display.curves import Frame, side_by_side
from nonlin.display.sliders import Slider, with_sliders

_TITLES = ("f(x)", "f′(x)")
_SAMPLES = 241
# By the number of sliders, the multiples of a parameter's value at which each one stops.
# The page holds a curve for every combination.
_MULTIPLES = {
    1: (0, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.25, 1.5, 2, 3, 5, 10, 20, 50),
    2: (-2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2),
    3: (-1, 0, 1, 2),
    4: (0, 1, 2),
}
MOST_SLIDERS = max(_MULTIPLES)


def in_terminal(subject: Subject, span: float) -> str:
    curves = zip(_TITLES, _sample(subject, span), strict=True)
    return side_by_side([(Frame.around(title, span, y), y) for title, y in curves])


def in_page(subject: Subject, span: float) -> str:
    names = list(subject.values)[:MOST_SLIDERS]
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
    # A multiple of 0 goes nowhere, so such a parameter moves to either side of it.
    tried = [start * each for each in _MULTIPLES[count]] if start else _MULTIPLES[max(count, 2)]
    stops = {
        stop + 0.0 for stop in tried if np.isfinite(_sample(subject.at({name: stop}), span)).any()
    }
    return Slider(name, sorted({start, *stops}), start)


def _sample(subject: Subject, span: float) -> np.ndarray:
    """The values and the slopes, with NaN wherever the function is undefined."""
    x = np.linspace(-span, span, _SAMPLES)
    try:
        values, slopes = subject.value(x), subject.slope(x)
    except ValueError:  # It refuses these parameters.
        return np.full((2, _SAMPLES), np.nan)
    return np.stack([values, np.where(np.isnan(values), np.nan, slopes)])
