"""Kinds of target. Each is a figure for one cell, and a way to sum up the cells that it covers."""

import math
from collections.abc import Callable, Sequence
from statistics import geometric_mean

from nonlin.bench.suite import Cell, Target
from nonlin.kernels.cpu import host

# None for a cell that the target does not cover.
type PerCell = Callable[[Cell], float | None]
type Summary = Callable[[list[float]], float]


def at_least(bound: float, description: str, figure: PerCell, summary: Summary = min) -> Target:
    return Target(description, _summed_up(figure, summary), bound, higher_is_better=True)


def on_average(bound: float, description: str, figure: PerCell) -> Target:
    return at_least(bound, f"{description}, geometric mean", figure, geometric_mean)


def at_most(bound: float, description: str, figure: PerCell, unit: str = "x") -> Target:
    return Target(description, _summed_up(figure, max), bound, higher_is_better=False, unit=unit)


def over_both_peers(**labels: object) -> Target:
    """The bound is higher on AMD with AVX-512, where torch's products use half the vector width."""
    target = host()
    bound = 2 if target is not None and target.is_amd and target.lanes == 16 else 1.2

    def figure(cell: Cell) -> float | None:
        peers = [cell.values[name] for name in ("eager", "compile") if name in cell.values]
        return min(peers) / cell.values["nonlin"] if cell.unit == "s" else None

    description = "speed-up over the faster of eager and torch.compile, worst"
    return at_least(bound, description, where(figure, **labels))


def lead(cell: Cell) -> float | None:
    return cell.lead


def value(name: str) -> PerCell:
    return lambda cell: cell.values.get(name)


def ratio(top: str, bottom: str) -> PerCell:
    return lambda cell: cell.ratios(bottom).get(top) if bottom in cell.values else None


def extra_cost(cell: Cell) -> float:
    return cell.values["nonlin"] - cell.values["eager"]


def where(figure: PerCell, **wanted: object) -> PerCell:
    """The figure, for cells whose labels have these values or pass these tests.

    A trailing underscore lets a keyword be a label, as in `pass_`.
    """

    def covers(cell: Cell) -> bool:
        pairs = ((cell.labels.get(name.rstrip("_")), test) for name, test in wanted.items())
        return all(test(label) if callable(test) else label == test for label, test in pairs)

    return lambda cell: figure(cell) if covers(cell) else None


def growth_with_depth(cells: Sequence[Cell]) -> float:
    """The time for one layer of a deep model over that of a shallow one: 1 if it is linear."""
    costs: dict[object, list[float]] = {}
    with_layers = [cell for cell in cells if "layers" in cell.labels]
    for cell in sorted(with_layers, key=lambda cell: cell.labels["layers"]):
        per_layer = cell.values["later call"] / int(cell.labels["layers"])
        costs.setdefault(cell.labels["model"], []).append(per_layer)
    return max((each[-1] / each[0] for each in costs.values()), default=math.nan)


def _summed_up(figure: PerCell, summary: Summary) -> Callable[[Sequence[Cell]], float]:
    def over(cells: Sequence[Cell]) -> float:
        figures = [each for each in map(figure, cells) if each is not None]
        return summary(figures) if figures else math.nan

    return over
