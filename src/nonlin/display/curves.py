"""The axis limits of sampled curves, and drawing the curves in a terminal."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# In characters. Two plots with their labels fit in 80 columns.
_WIDTH, _HEIGHT, _MARGIN = 31, 9, 7
_BLANK = "\N{BRAILLE PATTERN BLANK}"
# ANSI colour codes, for the curves on one pair of axes.
COLOURS = (34, 33, 32, 31, 35, 36, 95, 90)


@dataclass(frozen=True)
class Frame:
    """A plot's limits: x from -span to span, and y from low to high, which includes 0."""

    title: str
    span: float
    low: float
    high: float

    @classmethod
    def around(cls, title: str, span: float, y: np.ndarray, centred: bool = False) -> "Frame":
        """Limits that fit `y` but not its poles. `centred` leaves room for sliders to move it."""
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
            fraction = (y - self.low) / (self.high - self.low)
        points = np.stack([np.linspace(0, width, len(y)), fraction.clip(0, 1) * height], axis=1)
        inside = np.flatnonzero(np.abs(fraction - 0.5) <= 0.5 + 1e-9)
        runs = np.split(inside, np.flatnonzero(np.diff(inside) > 1) + 1)
        return [points[run] for run in runs if len(run)]

    @property
    def zero(self) -> float:
        """The height of y = 0, as a fraction of the frame's height."""
        return -self.low / (self.high - self.low)


def side_by_side(plots: Sequence[tuple[Frame, np.ndarray]]) -> str:
    """Plots in braille dots. Each row of an array is a coloured, numbered curve in its frame."""
    rows = zip(*(_lines(frame, np.atleast_2d(y)) for frame, y in plots), strict=True)
    return "\n".join("".join(row).rstrip() for row in rows)


def coloured(text: str, curve: int) -> str:
    return f"\x1b[{COLOURS[curve]}m{text}\x1b[0m"


def _dots(frame: Frame, y: np.ndarray, rows: int) -> np.ndarray:
    """The dots of each character, as the bits of its offset among the braille patterns."""
    from plotille import Canvas

    # A character has 2 by 4 dots, and the canvas counts in dots.
    canvas = Canvas(_WIDTH, rows, xmax=2 * _WIDTH, ymax=4 * rows)
    for stroke in frame.strokes(y, 2 * _WIDTH - 1, 4 * rows - 1):
        for start, end in itertools.pairwise(stroke.tolist()):
            canvas.line(*start, *end)
    lines = canvas.plot(linesep="\n").splitlines()
    return np.array([[*map(ord, line)] for line in lines]) - ord(_BLANK)


def _overlaid(dots: np.ndarray) -> list[str]:
    """Overlay the curves, and put each one's number where it is furthest from the others."""
    cells = [[chr(ord(_BLANK) + bits) for bits in row] for row in np.bitwise_or.reduce(dots)]
    is_alone = (dots > 0) & ((dots > 0).sum(0) == 1)
    for index, own in enumerate(map(np.argwhere, is_alone) if len(dots) > 1 else ()):
        others = np.argwhere(np.delete(dots, index, 0).any(0))
        if len(own):
            row, column = own[np.abs(own[:, None] - others).sum(2).min(1, initial=_WIDTH).argmax()]
            cells[row][column] = str(index + 1)
        for row, column in own:
            cells[row][column] = coloured(cells[row][column], index)
    return ["".join(row) for row in cells]


def _lines(frame: Frame, curves: np.ndarray) -> list[str]:
    rows = _HEIGHT if len(curves) == 1 else 2 * _HEIGHT
    ticks = {rows - 1 - round(frame.zero * (4 * rows - 1)) // 4: 0.0}
    ticks |= {0: frame.high, rows - 1: frame.low}
    body = [
        (f"{ticks[row]:.3g} ┤" if row in ticks else "│").rjust(_MARGIN) + f"{dots} "
        for row, dots in enumerate(_overlaid(np.stack([_dots(frame, y, rows) for y in curves])))
    ]
    half = _WIDTH // 2
    axis = f"{'└':>{_MARGIN}}{'┬':─^{_WIDTH}}"
    labels = f"{'':{_MARGIN}}{-frame.span:<{half}g}0{frame.span:>{half}g}"
    lines = [" " * _MARGIN + frame.title, *body, axis, labels]
    return [line.ljust(_MARGIN + _WIDTH + 1) for line in lines]
