"""Validating arguments and installed packages before any training starts."""

import math
import numbers
from collections.abc import Iterable
from typing import Any


def count(name: str, value: Any, minimum: int, maximum: int) -> int:
    """`value` as an int, if it is an integer within the bounds."""
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not (is_whole and minimum <= value <= maximum):
        raise ValueError(
            f"{name} must be a whole number from {minimum} to {maximum:,}, got {value!r}."
        )
    return int(value)


def one_of(name: str, value: Any, choices: Iterable[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}.")


def listed(values: Any) -> list[Any]:
    """`values` as a list. A single value becomes a list of one."""
    is_many = isinstance(values, Iterable) and not isinstance(values, str)
    return list(values) if is_many else [values]


def rate_grid(rates: Any) -> list[float]:
    given = listed(rates)
    if not given or not all(isinstance(r, numbers.Real) and 0 < float(r) < math.inf for r in given):
        raise ValueError(f"lrs must be one or more positive numbers, got {rates!r}.")
    return sorted(set(map(float, given)))
