"""The statistics that a report gives for one activation site."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from nonlin.health import histogram
from nonlin.health.curve import Curve
from nonlin.health.site import Site
from nonlin.models.naming import name_of

QUANTILES = (0.01, 0.25, 0.5, 0.75, 0.99)
# Sokar et al. (2023): a unit is dormant if its mean |output| is at most this share of its layer's.
_DORMANT = 0.025
# Below this share of the largest derivative, a unit gets no gradient. Leaky ReLU has 0.01.
_FLAT = 0.005
# Silent units are not merely rare if they are over this share of the layer, on at least this many
# samples, and the share has stopped falling.
_SETTLED_SHARE, _SETTLED_SAMPLES = 0.6, 256


@dataclass(frozen=True)
class Layer:
    """One activation site. Shares run from 0 to 1, and None means that it does not apply."""

    name: str
    module: str
    activation: str
    units: int
    # How many values each unit had: examples, unmasked tokens, or positions in images.
    samples: int
    enough_data: bool
    input_mean: float
    input_std: float
    # At 1, 25, 50, 75 and 99%.
    input_quantiles: list[float]
    firing_rate: float
    silent: float
    # The silent share on the first `earlier_samples`, which shows whether it is still falling.
    silent_earlier: float | None
    earlier_samples: int | None
    dead: float | None
    dormant: float
    saturation: float | None
    output_rms: float
    # The standard deviation of the outputs across samples, divided by their RMS.
    spread: float | None
    gradient_norm: float | None
    site: Site = field(repr=False, compare=False)

    @property
    def input_rms(self) -> float:
        return math.hypot(self.input_mean, self.input_std)

    def to_dict(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self) if each.repr}


@np.errstate(all="ignore")
def summarise(site: Site, min_samples: int) -> Layer:
    site.flush()
    sums, curve = site.sums, site.curve
    values = sums["rows"] * site.units
    means, squares = sums["x"] / sums["rows"], sums["x²"] / sums["rows"]
    silent = ~_fires(curve, site.max_input) & (sums["firing"] == 0)
    earlier_samples, silent_earlier = _earlier_silence(site)
    share = float(silent.mean())
    is_settled = (
        has_levelled_off(share, silent_earlier)
        and sums["effective samples"] >= _SETTLED_SAMPLES
        and share > _SETTLED_SHARE
    )
    # Rare units fire eventually. A dead unit would stay off even one standard deviation above its
    # largest input.
    upper_input = site.max_input + (0 if is_settled else np.sqrt(np.maximum(squares - means**2, 0)))
    is_flat = np.abs(curve.derivative(upper_input)) <= _FLAT * curve.shape.max_derivative
    dead = silent & ~_fires(curve, upper_input) & is_flat
    output_rms = math.sqrt(sums["y²"] / values)
    spread = None
    if sums["degrees of freedom"]:
        deviation = math.sqrt(sums["deviations²"] / sums["degrees of freedom"] / site.units)
        spread = deviation / output_rms if output_rms else 0.0
    return Layer(
        name=site.name,
        module=site.module,
        activation=name_of(site.formula),
        units=site.units,
        samples=sums["samples"],
        enough_data=sums["effective samples"] >= min_samples,
        input_mean=float(means.mean()),
        input_std=float(np.sqrt(np.maximum(squares.mean() - means.mean() ** 2, 0))),
        input_quantiles=histogram.quantiles(sums["histogram"], list(QUANTILES)),
        firing_rate=float(sums["firing"].sum() / values),
        silent=share,
        silent_earlier=silent_earlier,
        earlier_samples=earlier_samples,
        dead=None if curve.shape.squashes else float(dead.mean()),
        dormant=float((sums["|y|"] <= _DORMANT * sums["|y|"].mean()).mean()),
        saturation=sums["saturated"] / values if curve.shape.can_saturate else None,
        output_rms=output_rms,
        spread=spread,
        gradient_norm=math.sqrt(sums["gradient"] / sums["gradients"])
        if sums["gradients"]
        else None,
        site=site,
    )


def has_levelled_off(silent: float, earlier: float | None) -> bool:
    return earlier is not None and silent >= 0.95 * earlier


def _earlier_silence(site: Site) -> tuple[int, float] | tuple[None, None]:
    """An earlier sample count, at most half the total, and the silent share at that time."""
    for count, max_input in reversed(site.earlier_maxima):
        if 2 * count <= site.sums["samples"]:
            return count, float(1 - _fires(site.curve, max_input).mean())
    return None, None


def _fires(curve: Curve, x: np.ndarray) -> np.ndarray:
    # Negated, so that NaN does not count as silent.
    return ~(curve(x.astype(float)) <= curve.shape.rest)
