"""exp(-u²) and the error functions."""

import math
from dataclasses import replace

from nonlin.formula.graph import Node, where
from nonlin.kernels.expansions.elements import (
    LN2,
    Accuracy,
    Precision,
    at_least,
    at_most,
    finite,
    fma,
    multiple_of,
    peel_factor,
    split,
    with_sign_of,
)
from nonlin.kernels.expansions.exponential import (
    BIAS,
    WIDE_BIAS,
    nearest_power,
    negative_expm1,
    scaled,
)


def _magnitude(precision: Precision, u: Node) -> tuple[float, Node]:
    """c and a with |u| = c · a. a is clamped to the point at which exp(-u²) underflows to 0."""
    factor, v = peel_factor(u)
    return abs(factor), at_most(abs(v), (10.25 if precision.subnormals else 9.38) / abs(factor))


def gauss(precision: Precision, u: Node, times: Node | None = None) -> Node:
    """exp(-u²) · times."""
    factor, magnitude = _magnitude(precision, u)
    rate, square = -factor * factor, magnitude * magnitude
    n, field = nearest_power(square, rate, WIDE_BIAS if precision.subnormals else BIAS)
    if precision.short:
        rest = precision.subtract_multiple(square, n, LN2 / rate)
    else:
        # The square is never rounded: that alone would cost 40 ulp in the tail.
        mantissa, exponent = math.frexp(LN2 / rate)
        step = math.ldexp(round(mantissa * 2**16), exponent - 16)  # So that n · step is exact.
        rest = fma(n, step - LN2 / rate, fma(magnitude, magnitude, n * -step))
        if (lost := _shift_error(peel_factor(u)[1], magnitude)) is not None:
            rest, precision = rest + lost, replace(precision, accuracy=Accuracy.FINE)
    if times is None:
        return scaled(precision.polynomial("exp", rest, rate), field, precision.subnormals)
    return scaled(precision.times_polynomial(times, "exp", rest, rate), field, precision.subnormals)


def _shift_error(v: Node, magnitude: Node) -> Node | None:
    """The error in v² from rounding v = x + constant. For a small x it is many ulp of x."""
    if v.op not in ("add", "sub") or v.args[1].number is None:
        return None
    x, shift = v.args
    high, low = split(shift.value if v.op == "add" else -shift.value)
    lost = (x - (v - high)) + low
    return where(abs(v) <= magnitude, (v + v) * lost, 0)


def _erfcx(precision: Precision, u: Node) -> Node:
    """erfc(|u|) · exp(u²), as a ratio of polynomials."""
    factor, magnitude = _magnitude(precision, u)
    above = precision.polynomial("erfc", magnitude, factor)
    below = fma(magnitude, precision.polynomial("erfc excess", magnitude, factor, factor), above)
    return precision.quotient(above, below)


def _of_outer_factor(precision: Precision) -> Precision:
    """The precision of a factor that multiplies the whole result, so that nothing cancels."""
    return replace(precision, accuracy=Accuracy.SHORT) if precision.short_factors else precision


def _is_negative(u: Node) -> Node:
    factor, v = peel_factor(u)
    return v < 0 if factor > 0 else v > 0


def erfc(precision: Precision, u: Node) -> Node:
    tail = gauss(precision, u, times=_erfcx(precision, u))
    return where(_is_negative(u), 2 - tail, tail)


def times_half_erfc(precision: Precision, u: Node) -> Node:
    """v · erfc(u) / 2 for u = c · v. For GELU that is relu(v) - |v| · erfc(|u|) / 2."""
    (factor, v), (_, magnitude) = peel_factor(u), _magnitude(precision, u)
    tail = gauss(_of_outer_factor(precision), u, times=_erfcx(precision, u))
    side = at_least(v, 0) if factor < 0 else at_most(v, 0)
    return fma(tail, math.copysign(0.5, factor) * magnitude, side)


def erfc_plus_slope(precision: Precision, u: Node, k: Node) -> Node:
    """erfc(u) + k · gauss(u), with gauss(u) factored out of the two terms that cancel."""
    ratio = _erfcx(precision, u)
    if (multiple := multiple_of(k, u)) is not None:
        outwards = multiple if peel_factor(u)[0] > 0 else -multiple
        tail = gauss(_of_outer_factor(precision), u) * fma(
            outwards, _magnitude(precision, u)[1], ratio
        )
        return where(_is_negative(u), 2 - tail, tail)
    both = finite(k + where(_is_negative(u), -ratio, ratio))
    return fma(gauss(precision, u), both, where(_is_negative(u), 2, 0))


def erf(precision: Precision, u: Node) -> Node:
    magnitude = at_most(abs(u), 4)  # From here on the result is 1.
    return with_sign_of(
        negative_expm1(precision, -magnitude * precision.polynomial("erf", magnitude)), u
    )
