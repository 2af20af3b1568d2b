"""Naming a formula after the catalogue activation that it equals."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nonlin.activations.registry import get, names
from nonlin.formula import Formula
from nonlin.formula.formula import UP, X
from nonlin.formula.graph import ONE, constant, substitute
from nonlin.formula.reductions import COUNT
from nonlin.formula.rewrites import stabilise
from nonlin.kernels.plain import evaluate
from nonlin.ops import pointwise

# Parameter values that no catalogue activation has as a default.
_TRIAL_VALUES = (0.37, 0.61, 0.83, 1.19)


@functools.lru_cache(maxsize=256)
def name_of(formula: Formula) -> str:
    """The name of the catalogue activation with the same values, or else the formula's text."""
    count = len(formula.parameters)
    if count > len(_TRIAL_VALUES) or formula.reduces:
        return formula.text
    values = pointwise(formula, _points(), *_TRIAL_VALUES[:count])
    for name, expected in _catalogue_values(count):
        # Loose enough for constants written to ten digits; the two GELUs differ by 5e-4.
        if torch.allclose(values, expected, rtol=1e-7, atol=1e-8):
            return name
    return formula.text


def name_with_values(formula: Formula, values: Sequence[Any]) -> str:
    """The name of a formula, a gate or a norm whose variables have these values."""
    pairs = list(zip(formula.variables, values, strict=True))
    numbers = {variable: constant(value) for variable, value in pairs if type(value) is float}
    if formula.reduces:
        return _norm_name(formula, [value if type(value) is float else 1.0 for value in values])
    tensors = [each for each in formula.variables if each not in numbers and each is not UP]
    name = name_of(Formula(tensors, [stabilise(substitute(formula.body, {**numbers, UP: ONE}))]))
    if UP not in formula.variables:
        return name
    return "product" if formula.body is X * UP else f"gated {name}"


def _norm_name(formula: Formula, values: Sequence[float]) -> str:
    """The name of the norm that the formula computes, up to a scale and a shift."""
    rows = _points()[:192].view(4, -1) * 10
    with_count = Formula([*formula.variables, COUNT], formula.outputs)
    found = evaluate(with_count.key, [rows, *values[1:], float(rows.shape[1])], rows.dtype)
    for norm in (F.rms_norm, F.layer_norm):
        pair = torch.stack([found.flatten(), norm(rows, rows.shape[1:]).flatten()])
        if torch.corrcoef(pair)[0, 1] > 1 - 1e-7:
            return norm.__name__
    return "a norm with a formula"


def _points() -> Tensor:
    """Test points: multiples of 1/8, where kinks lie, and the tails, which tell relu6 from relu."""
    centre = torch.arange(-96, 97, dtype=torch.float64, device="cpu") / 8
    magnitudes = torch.logspace(-3, 4, 43, dtype=torch.float64, device="cpu")
    return torch.cat([centre, magnitudes, -magnitudes])


@functools.cache
def _catalogue_values(count: int) -> list[tuple[str, Tensor]]:
    # Activations with required parameters come first: with a learned slope, the name is prelu. Then
    # the shorter name wins: elu, where celu has the same values.
    ordered = sorted(names(), key=lambda name: (None not in get(name).defaults.values(), len(name)))
    return [(name, values) for name in ordered for values in _activation_values(name, count)]


def _activation_values(name: str, count: int) -> Iterator[Tensor]:
    """An activation's values for each assignment of `count` trial values to its parameters."""
    activation = get(name)
    x = _points()
    if count == 0 and None not in activation.defaults.values():
        yield activation(x)
    elif count == len(activation.defaults):
        trial = torch.tensor(_TRIAL_VALUES[:count], dtype=x.dtype, device=x.device)
        for order in itertools.permutations(trial):
            with contextlib.suppress(ValueError):  # Such as a lower bound above the upper one.
                yield activation(x, **dict(zip(activation.defaults, order, strict=True)))
