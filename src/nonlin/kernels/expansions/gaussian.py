"""exp(-u²) and the error functions."""

import math
from dataclasses import replace

from nonlin.formula.graph import Node, where
from nonlin.kernels.expansions.elements import (
    LN2,
    Grade,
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


def _size(precision: Precision, u: Node) -> tuple[float, Node]:
    """c and a with |u| = c · a, held where exp(-u²) has just become zero."""
    factor, v = peel_factor(u)
    return abs(factor), at_most(abs(v), (10.25 if precision.subnormals else 9.38) / abs(factor))


def gauss(precision: Precision, u: Node, times: Node | None = None) -> Node:
    factor, size = _size(precision, u)
    rate, square = -factor * factor, size * size
    n, field = nearest_power(square, rate, WIDE_BIAS if precision.subnormals else BIAS)
    if precision.short:
        rest = precision.subtract_multiple(square, n, LN2 / rate)
    else:
        # The square is never rounded: that alone would cost 40 ulp in the tail.
        mantissa, exponent = math.frexp(LN2 / rate)
        step = math.ldexp(round(mantissa * 2**16), exponent - 16)  # So that n · step is exact.
        rest = fma(n, step - LN2 / rate, fma(size, size, n * -step))
        if (lost := _lost_to_shift(peel_factor(u)[1], size)) is not None:
            rest, precision = rest + lost, replace(precision, grade=Grade.FINE)
    if times is None:
        return scaled(precision.polynomial("exp", rest, rate), field, precision.subnormals)
    return scaled(precision.times_polynomial(times, "exp", rest, rate), field, precision.subnormals)


def _lost_to_shift(v: Node, size: Node) -> Node | None:
    """What rounding took from v², if v = x + constant. For a small x that is many of x's ulp."""
    if v.op not in ("add", "sub") or v.args[1].number is None:
        return None
    x, shift = v.args
    high, low = split(shift.value if v.op == "add" else -shift.value)
    lost = (x - (v - high)) + low
    return where(abs(v) <= size, (v + v) * lost, 0)


def _tail_over_gauss(precision: Precision, u: Node) -> Node:
    factor, size = _size(precision, u)
    above = precision.polynomial("erfc", size, factor)
    below = fma(size, precision.polynomial("erfc excess", size, factor, factor), above)
    return precision.quotient(above, below)


def _for_a_factor(precision: Precision) -> Precision:
    return replace(precision, grade=Grade.SHORT) if precision.short_factors else precision


def _is_negative(u: Node) -> Node:
    factor, v = peel_factor(u)
    return v < 0 if factor > 0 else v > 0


def erfc(precision: Precision, u: Node) -> Node:
    tail = gauss(precision, u, times=_tail_over_gauss(precision, u))
    return where(_is_negative(u), 2 - tail, tail)


def times_half_erfc(precision: Precision, u: Node) -> Node:
    """v · erfc(u) / 2 for u = c · v: all of v on one side, but for a tail on both."""
    (factor, v), (_, size) = peel_factor(u), _size(precision, u)
    tail = gauss(_for_a_factor(precision), u, times=_tail_over_gauss(precision, u))
    side = at_least(v, 0) if factor < 0 else at_most(v, 0)
    return fma(tail, math.copysign(0.5, factor) * size, side)


def erfc_plus_slope(precision: Precision, u: Node, k: Node) -> Node:
    """erfc(u) + k · gauss(u), with gauss(u) taken out of the two terms that cancel."""
    ratio = _tail_over_gauss(precision, u)
    if (multiple := multiple_of(k, u)) is not None:
        outwards = multiple if peel_factor(u)[0] > 0 else -multiple
        tail = gauss(_for_a_factor(precision), u) * fma(outwards, _size(precision, u)[1], ratio)
        return where(_is_negative(u), 2 - tail, tail)
    both = finite(k + where(_is_negative(u), -ratio, ratio))
    return fma(gauss(precision, u), both, where(_is_negative(u), 2, 0))


def erf(precision: Precision, u: Node) -> Node:
    size = at_most(abs(u), 4)  # From here on the result is 1.
    return with_sign_of(negative_expm1(precision, -size * precision.polynomial("erf", size)), u)
