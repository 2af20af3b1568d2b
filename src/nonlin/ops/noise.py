"""Formulas that draw a random number for each element, from seeds that torch's generator gives."""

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

# No input, or the rate would be rounded to 16 bits before it is compared.
_DRAWN = Node("parameter", value="noise")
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
    """For the torch route: the same random numbers, drawn into a tensor that is one more value."""
    if "noise as input" not in formula.cache:
        body = substitute(formula.body, {NOISE: _DRAWN})
        formula.cache["noise as input"] = Formula([*formula.variables, _DRAWN], [body])
    numbers = torch.empty(like.shape, dtype=torch.float32, device=like.device)
    seeds = [values[formula.variables.index(seed)] for seed in SEEDS]
    launch_into(_NOISE_ALONE, (numbers, *seeds), (numbers,))
    return formula.cache["noise as input"], [*values, numbers]
