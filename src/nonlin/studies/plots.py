"""The figures of a study."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nonlin.display import Figure

# In inches, with room for a legend of formulas.
_SIZE = (10, 4)


def by_rate(
    lrs: Sequence[float], lines: Mapping[str, tuple[Sequence[float], float]], metric: str
) -> Figure:
    """`lines` has each activation's validation scores, and its tuned rate."""

    def draw(figure: Any) -> None:
        axes = figure.subplots()
        for name, (scores, tuned) in lines.items():
            axes.plot(lrs, scores, "o-", markevery=[lrs.index(tuned)], label=name)
        axes.set(xscale="log", xlabel="learning rate", ylabel=f"validation {metric}")
        axes.set_xticks(lrs, [f"{lr:g}" for lr in lrs])
        axes.minorticks_off()
        _finish(figure, axes)

    return Figure(
        "Score by learning rate", draw, "Means over the seeds. A dot is the tuned rate.", _SIZE
    )


def curves(lines: Mapping[str, Sequence[tuple[int, float]]]) -> Figure:
    def draw(figure: Any) -> None:
        axes = figure.subplots()
        for name, points in lines.items():
            axes.plot(*zip(*points, strict=True), label=name)
        axes.set(xlabel="step", ylabel="validation loss")
        _finish(figure, axes)

    return Figure("Learning curves", draw, "Means over the seeds, at the tuned rates.", _SIZE)


def shapes(x: np.ndarray, lines: Mapping[str, np.ndarray]) -> Figure:
    def draw(figure: Any) -> None:
        axes = figure.subplots()
        for name, y in lines.items():
            axes.plot(x, y, label=name)
        axes.set(xlabel="x", ylim=(-4, 4))
        _finish(figure, axes)

    return Figure("The functions", draw, "Each times its gain, with initial parameters.", _SIZE)


def _finish(figure: Any, axes: Any) -> None:
    axes.grid()
    labels = [line.get_label() for line in axes.lines]
    shortened = [label if len(label) <= 45 else f"{label[:44]}…" for label in labels]
    figure.legend(axes.lines, shortened, loc="outside right upper")
