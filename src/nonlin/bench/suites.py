"""The suites, and the targets that each is held to. A new suite is one more entry here."""

from collections.abc import Sequence
from statistics import geometric_mean

from nonlin.bench.contenders import across_values, against_peers
from nonlin.bench.grid import Grid
from nonlin.bench.models import model_cases, model_targets
from nonlin.bench.startup import startup_cases
from nonlin.bench.suite import Cell, Suite, Target
from nonlin.bench.workloads import SMOOTH_FUNCTIONS, USER_FORMULAS


def speedup_over(peer: str, at_least: float) -> Target:
    def figure(cells: Sequence[Cell]) -> float:
        return geometric_mean(cell.ratios("nonlin")[peer] for cell in cells)

    return Target(f"speed-up over {peer}, geometric mean", figure, at_least, higher_is_better=True)


def worst_slowdown(baseline: str, at_most: float) -> Target:
    def figure(cells: Sequence[Cell]) -> float:
        return max(max(cell.ratios(baseline).values()) for cell in cells)

    return Target(f"worst time over {baseline}", figure, at_most, higher_is_better=False)


def duration(step: str, at_most: float) -> Target:
    def figure(cells: Sequence[Cell]) -> float:
        return max(cell.seconds[step] for cell in cells)

    return Target(step, figure, at_most, higher_is_better=False, unit="s")


_SUITES = (
    Suite(
        "catalogue",
        "the smooth built-in functions against torch",
        Grid(SMOOTH_FUNCTIONS, against_peers),
        [speedup_over("eager", at_least=1.7)],
    ),
    Suite(
        "formulas",
        "users' formulas of four or more operations against torch",
        Grid(USER_FORMULAS, against_peers),
        [speedup_over("eager", at_least=3)],
    ),
    Suite(
        "values",
        "nonlin on values that lead to subnormal numbers, against standard normal ones",
        # Small enough for the cache, so that waiting for memory cannot hide slow arithmetic.
        Grid(SMOOTH_FUNCTIONS + USER_FORMULAS, across_values, sizes=[2**18]),
        # The aim is 1; the rest is room for noise in the worst of a hundred ratios.
        [worst_slowdown("normal", at_most=1.25)],
        baseline="normal",
    ),
    Suite(
        "models",
        "whole models without their output heads, before and after accelerate",
        model_cases,
        model_targets(),
    ),
    Suite(
        "startup",
        "the import after torch's, and a formula from definition to its first gradient",
        startup_cases,
        [
            duration("import", at_most=0.15),
            duration("first formula", at_most=0.3),
            duration("next formula", at_most=0.3),
        ],
        baseline=None,
    ),
)

SUITES = {suite.name: suite for suite in _SUITES}
