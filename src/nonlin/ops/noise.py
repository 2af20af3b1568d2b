"""Formulas that draw a random number for each element, seeded from torch's generator."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nonlin.formula import Formula
from nonlin.formula.formula import X
from nonlin.formula.graph import Node, substitute, where
from nonlin.kernels.launcher import launch_into

SEEDS = (Node("parameter", value="first seed"), Node("parameter", value="second seed"))
NOISE = Node("noise", *SEEDS)
RATE = Node("parameter", value="drop rate")

# A parameter, because the rate would be rounded to 16 bits before a comparison with an input.
_DRAWN = Node("parameter", value="noise")
_OFFSETS = (Node("input", value="row offset"), Node("input", value="column offset"))
_NOISE_ALONE = Formula([X, *SEEDS], [NOISE])


def draw_seeds(beside: Tensor) -> Sequence[Any]:
    """Values for SEEDS. On a GPU they stay there, so a CUDA graph draws anew at each replay."""
    seeds = torch.rand(2, dtype=torch.float32, device=beside.device)
    return seeds.tolist() if beside.is_cpu else seeds.unbind()


def dropped(formula: Formula) -> Formula:
    """The formula followed by dropout, with RATE and SEEDS as further variables."""
    if "dropped" not in formula.cache:
        body = formula.body * where(NOISE < RATE, 0, 1 / (1 - RATE))
        formula.cache["dropped"] = Formula([*formula.variables, RATE, *SEEDS], [body])
    return formula.cache["dropped"]


def as_input(formula: Formula, values: Sequence[Any], like: Tensor) -> tuple[Formula, list[Any]]:
    """For the fallback: the formula and values, with the same random numbers as an extra tensor."""
    if "noise as input" not in formula.cache:
        body = substitute(formula.body, {NOISE: _DRAWN})
        formula.cache["noise as input"] = Formula([*formula.variables, _DRAWN], [body])
    numbers = torch.empty(like.shape, dtype=torch.float32, device=like.device)
    seeds = [values[formula.variables.index(seed)] for seed in SEEDS]
    launch_into(_NOISE_ALONE, (numbers, *seeds), (numbers,))
    return formula.cache["noise as input"], [*values, numbers]


def in_parts(formula: Formula, shape: Sequence[int], trailing: int) -> tuple[Formula, list[Tensor]]:
    """For a kernel that runs on slices of a matrix: the formula with two offset inputs added.

    Also returns their values, a column and a row whose sum is each element's flat index in the
    whole matrix. The new inputs go before the last `trailing` variables.
    """
    if (key := (in_parts, trailing)) not in formula.cache:
        assert formula.noise is not None
        placed = {formula.noise: Node("noise", *formula.noise.args, *_OFFSETS)}
        variables = list(formula.variables)
        variables[len(variables) - trailing : len(variables) - trailing] = _OFFSETS
        formula.cache[key] = Formula(variables, [substitute(e, placed) for e in formula.outputs])
    starts = torch.arange(0, math.prod(shape), shape[-1], device="cpu")[:, None]
    offsets = starts, torch.arange(shape[-1], device="cpu")[None]
    return formula.cache[key], [each.int().view(torch.float32) for each in offsets]
