"""For type checkers: the names of the catalogue's parameters and options."""

from typing import Any, TypedDict


class Keywords(TypedDict, total=False):
    """A ParamSpec cannot be extended with `inplace`, so a call with it accepts any of these."""

    alpha: Any
    alpha_n: Any
    alpha_p: Any
    approximate: Any
    b: Any
    beta: Any
    eps: Any
    lambd: Any
    lower: Any
    max_val: Any
    min_val: Any
    negative_slope: Any
    threshold: Any
    training: Any
    upper: Any
    value: Any
    weight: Any
