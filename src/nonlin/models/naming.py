"""Naming a formula after the catalogue member that it equals."""

import contextlib
import functools
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from nonlin.activations.registry import get, names
from nonlin.formula import Formula
from nonlin.models.probing import probe_points
from nonlin.ops import pointwise

# Values for a formula's parameters that no catalogue member has as a default.
_TRIAL_VALUES = (0.37, 0.61, 0.83, 1.19)


@functools.lru_cache(maxsize=256)
def name_of(formula: Formula) -> str:
    """The name of the catalogue member with the same values everywhere, or the formula's text."""
    count = len(formula.parameters)
    if count > len(_TRIAL_VALUES):
        return formula.text
    values = pointwise(formula, probe_points(torch.float64), *_TRIAL_VALUES[:count])
    for name, expected in _catalogue_values(count):
        # Loose enough for constants written to ten digits; the two GELUs differ by 5e-4.
        if torch.allclose(values, expected, rtol=1e-7, atol=1e-8):
            return name
    return formula.text


@functools.cache
def _catalogue_values(count: int) -> list[tuple[str, Tensor]]:
    # Members that must be given their parameters come first: with a learned slope it is prelu.
    # Then the shorter name is the usual one: elu, where celu has the same values.
    ordered = sorted(names(), key=lambda name: (None not in get(name).defaults.values(), len(name)))
    return [(name, values) for name in ordered for values in _member_values(name, count)]


def _member_values(name: str, count: int) -> Iterator[Tensor]:
    """A member's values for each way of handing it `count` parameters."""
    member = get(name)
    x = probe_points(torch.float64)
    if count == 0 and None not in member.defaults.values():
        yield member(x)
    elif count == len(member.defaults):
        trial = torch.tensor(_TRIAL_VALUES[:count], dtype=x.dtype, device=x.device)
        for order in itertools.permutations(trial):
            with contextlib.suppress(ValueError):  # Such as a lower bound above the upper one.
                yield member(x, **dict(zip(member.defaults, order, strict=True)))
