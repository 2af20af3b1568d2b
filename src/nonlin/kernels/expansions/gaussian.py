"""exp(-u²) and the error functions."""

import math

from nonlin.formula.graph import Node, where
from nonlin.kernels.expansions.elements import (
    LN2,
    Precision,
    at_most,
    fma,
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


def gauss(precision: Precision, u: Node) -> Node:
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
        rest = _with_lost_shift(rest, peel_factor(u)[1], size)
    return scaled(precision.polynomial("exp", rest, rate), field, precision.subnormals)


def _with_lost_shift(square: Node, v: Node, size: Node) -> Node:
    """Put back into v² what rounding took from v = x + constant, for a small x."""
    if v.op not in ("add", "sub") or v.args[1].number is None:
        return square
    x, shift = v.args
    high, low = split(shift.value if v.op == "add" else -shift.value)
    lost = (x - (v - high)) + low
    return where(abs(v) <= size, fma(v + v, lost, square), square)


def erfc(precision: Precision, u: Node) -> Node:
    factor, size = _size(precision, u)
    above = precision.polynomial("erfc", size, factor)
    below = precision.polynomial("erfc denominator", size, factor)
    tail = gauss(precision, u) * (above / below)
    signed_factor, v = peel_factor(u)
    return where(v < 0 if signed_factor > 0 else v > 0, 2 - tail, tail)


def erf(precision: Precision, u: Node) -> Node:
    size = at_most(abs(u), 4)  # From here on the result is 1.
    return with_sign_of(negative_expm1(precision, -size * precision.polynomial("erf", size)), u)
