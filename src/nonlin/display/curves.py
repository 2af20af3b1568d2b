"""Sampled curves in a frame, and their drawing in a terminal."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# In characters. Two plots with their labels fit in 80 columns.
_WIDTH, _HEIGHT, _MARGIN = 31, 9, 7


@dataclass(frozen=True)
class Frame:
    """What a plot shows: x from -span to span, and y from low to high, with 0 among them."""

    title: str
    span: float
    low: float
    high: float

    @classmethod
    def around(cls, title: str, span: float, y: np.ndarray, centred: bool = False) -> "Frame":
        """A frame that a pole does not flatten. A centred one leaves room for the curve to move."""
        y = np.clip(y[np.isfinite(y)], -1e300, 1e300)
        if not y.any():
            return cls(title, span, -1, 1)
        usual = float(np.quantile(np.abs(y[y != 0]), 0.75))
        low, high = np.clip([min(y.min(), 0), max(y.max(), 0)], -5 * usual, 5 * usual)
        if centred:
            low, high = -1.5 * usual, 1.5 * usual
        step = 10.0 ** math.floor(math.log10(max(high - low, 1e-300))) / 2
        return cls(title, span, math.floor(low / step) * step, math.ceil(high / step) * step)

    def strokes(self, y: np.ndarray, width: float, height: float) -> list[np.ndarray]:
        """The unbroken runs of evenly spaced samples, as points from the bottom left corner."""
        with np.errstate(over="ignore"):
            share = (y - self.low) / (self.high - self.low)
        points = np.stack([np.linspace(0, width, len(y)), share.clip(0, 1) * height], axis=1)
        inside = np.flatnonzero(np.abs(share - 0.5) <= 0.5 + 1e-9)
        runs = np.split(inside, np.flatnonzero(np.diff(inside) > 1) + 1)
        return [points[run] for run in runs if len(run)]

    @property
    def zero(self) -> float:
        """The height of y = 0, as a share of the frame's."""
        return -self.low / (self.high - self.low)


def side_by_side(plots: Sequence[tuple[Frame, np.ndarray]]) -> str:
    """Curves in braille dots, each in its own frame."""
    rows = zip(*itertools.starmap(_lines, plots), strict=True)
    return "\n".join("".join(row).rstrip() for row in rows)


def _lines(frame: Frame, y: np.ndarray) -> list[str]:
    from plotille import Canvas

    # A character has 2 by 4 dots, and the canvas counts in dots.
    width, height = 2 * _WIDTH - 1, 4 * _HEIGHT - 1
    canvas = Canvas(_WIDTH, _HEIGHT, xmax=width + 1, ymax=height + 1)
    for stroke in frame.strokes(y, width, height):
        for start, end in itertools.pairwise(stroke.tolist()):
            canvas.line(*start, *end)

    ticks = {_HEIGHT - 1 - round(frame.zero * height) // 4: 0.0}
    ticks |= {0: frame.high, _HEIGHT - 1: frame.low}
    body = [
        (f"{ticks[row]:.3g} ┤" if row in ticks else "│").rjust(_MARGIN) + dots
        for row, dots in enumerate(canvas.plot(linesep="\n").splitlines())
    ]
    half = _WIDTH // 2
    axis = f"{'└':>{_MARGIN}}{'┬':─^{_WIDTH}}"
    labels = f"{'':{_MARGIN}}{-frame.span:<{half}g}0{frame.span:>{half}g}"
    lines = [" " * _MARGIN + frame.title, *body, axis, labels]
    return [line.ljust(_MARGIN + _WIDTH + 1) for line in lines]
