"""log and the functions made from it."""

import math

from nonlin.formula.graph import Node, where
from nonlin.kernels.expansions.elements import (
    LN2,
    MANTISSA_BITS,
    ROUNDER,
    Precision,
    at_least,
    at_most,
    bits,
    fma,
    from_bits,
    integer,
    split,
    with_sign_of,
)
from nonlin.kernels.expansions.exponential import WIDE_BIAS, exp, scaled

_ROOT_OF_A_HALF = 0x3F35_04F3
_LONGEST_PRODUCT = 8


def _log_parts(precision: Precision, u: Node, maybe_subnormal: bool) -> tuple[Node, Node]:
    """k and log(m), for u = 2^k · m with m near 1. The second carries infinities and NaN."""
    is_tiny = u < 2.0**-126
    normal = where(is_tiny, u * 2.0**24, u) if maybe_subnormal else u
    exponent = integer("sar", integer("isub", bits(normal), _ROOT_OF_A_HALF), MANTISSA_BITS)
    f = from_bits(integer("isub", bits(normal), integer("shl", exponent, MANTISSA_BITS))) - 1
    k = Node("to_real", exponent)
    ordinary = where(u < math.inf, precision.times_polynomial(f, "log", f), u)
    return (
        k - where(is_tiny, 24, 0) if maybe_subnormal else k,
        where(u <= 0, where(u < 0, math.nan, -math.inf), ordinary),
    )


def _assemble(k: Node, log_m: Node) -> Node:
    high, low = split(LN2)
    return fma(k, high, fma(k, low, log_m))


def log(precision: Precision, u: Node) -> Node:
    return _assemble(*_log_parts(precision, u, maybe_subnormal=True))


def log1p(precision: Precision, u: Node) -> Node:
    total = 1 + u
    k, log_m = _log_parts(precision, total, maybe_subnormal=False)
    lost = (u - (total - 1)) / total  # NaN only at the two ends, where log_m is infinite.
    return _assemble(k, log_m + where(lost > -1, lost, 0))


def asinh(precision: Precision, u: Node) -> Node:
    magnitude = abs(u)
    is_large = magnitude > 2.0**30
    excess = magnitude * magnitude / (1 + Node("sqrt", fma(magnitude, magnitude, 1)))
    logarithm = log1p(precision, where(is_large, magnitude, magnitude + excess))
    return with_sign_of(logarithm + where(is_large, LN2, 0), u)


def power(precision: Precision, base: Node, exponent: Node) -> Node:
    number = exponent.number
    if number is not None and number.is_integer() and 0 < abs(number) <= _LONGEST_PRODUCT:
        product = _repeated_product(base, abs(int(number)))
        return product if number > 0 else 1 / product
    if number == -0.5:
        return 1 / Node("sqrt", base)
    if base.number is not None and 0 < base.value < math.inf and base.value != 1:
        return exp(precision, math.log(base.value) * exponent)
    magnitude = _power_of_magnitude(precision, abs(base), at_most(at_least(exponent, -1e30), 1e30))
    # The special cases are those of C's pow.
    is_whole = Node("floor", exponent).equals(exponent)
    is_odd = is_whole & ~Node("floor", 0.5 * exponent).equals(0.5 * exponent)
    is_real = is_whole | ~(base < 0) | base.equals(-math.inf)
    signed = where(is_odd, with_sign_of(magnitude, base), where(is_real, magnitude, math.nan))
    return where(exponent.equals(0) | base.equals(1), 1, signed)


def _repeated_product(base: Node, count: int) -> Node:
    if count == 1:
        return base
    return _repeated_product(base, count // 2) * _repeated_product(base, count - count // 2)


def _power_of_magnitude(precision: Precision, magnitude: Node, y: Node) -> Node:
    """2^(y k + y log2 m), for magnitude = 2^k · m.

    The nearest integer n is subtracted from the large term y k in an fma, to keep its low bits.
    """
    k, log_m = _log_parts(Precision(), magnitude, maybe_subnormal=True)
    log2_m = log_m * (1 / LN2)
    shifted = at_most(at_least(y * (k + log2_m), -152), 129) + (ROUNDER + WIDE_BIAS)
    n = shifted - (ROUNDER + WIDE_BIAS)
    rest = at_most(at_least(fma(y, log2_m, fma(y, k, -n)), -1), 1)
    return scaled(precision.polynomial("exp", rest, LN2), bits(shifted), wide=True)
