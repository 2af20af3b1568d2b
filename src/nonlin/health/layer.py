"""What a report says of one activation site, worked out from its totals."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from nonlin.health import histogram
from nonlin.health.curve import Curve
from nonlin.health.site import Site
from nonlin.models.naming import name_of

QUANTILES = (0.01, 0.25, 0.5, 0.75, 0.99)
# Sokar et al. (2023): a unit whose mean output is at most this share of its layer's.
_DORMANT = 0.025
# Below this share of the peak slope a unit gets no gradient. A leaky ReLU has twice as much.
_FLAT = 0.005
# Where so many units are silent, on so many samples, and no more wake, they are not merely rare.
_MOST, _PLENTY = 0.6, 256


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
    # How much the outputs differ from one sample to the next, over their size.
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
    site.fold()
    sums, curve = site.sums, site.curve
    values = sums["rows"] * site.units
    means, squares = sums["x"] / sums["rows"], sums["x²"] / sums["rows"]
    silent = ~_fires(curve, site.peak) & (sums["firing"] == 0)
    earlier_samples, silent_earlier = _earlier_silence(site)
    share = float(silent.mean())
    is_settled = (
        has_levelled_off(share, silent_earlier) and sums["worth"] >= _PLENTY and share > _MOST
    )
    # Rare units fire sooner or later. A dead one is a whole deviation short even at its largest.
    reach = site.peak + (0 if is_settled else np.sqrt(np.maximum(squares - means**2, 0)))
    is_flat = np.abs(curve.slope(reach)) <= _FLAT * curve.shape.peak_slope
    dead = silent & ~_fires(curve, reach) & is_flat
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
        enough_data=sums["worth"] >= min_samples,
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
    """A count of at most half the samples, and the share that was silent on those."""
    for count, peak in reversed(site.earlier_peaks):
        if 2 * count <= site.sums["samples"]:
            return count, float(1 - _fires(site.curve, peak).mean())
    return None, None


def _fires(curve: Curve, x: np.ndarray) -> np.ndarray:
    # Negated, since NaN is no sign of silence.
    return ~(curve(x.astype(float)) <= curve.shape.rest)
