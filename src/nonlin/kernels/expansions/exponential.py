"""exp and the functions made from it.

All start from u = n · ln 2 + r with an integer n, so that exp(u) = 2^n · exp(r) for a small r.
"""

from nonlin.formula.graph import Node, where
from nonlin.kernels.expansions.elements import (
    LARGEST,
    LN2,
    MANTISSA_BITS,
    ROUNDER,
    Precision,
    at_least,
    at_most,
    bits,
    finite,
    fma,
    from_bits,
    integer,
    multiple_of,
    peel_factor,
    with_sign_of,
)

# The exponent field of 2^n is n + 127. Field 0 reads as zero and 255 as infinity.
BIAS = 127
# With this bias the field is shared by two factors, which reach subnormal numbers too.
WIDE_BIAS = 2 * BIAS


def nearest_power(v: Node, factor: float, bias: int) -> tuple[Node, Node]:
    """The n for u = factor · v, and an integer whose low bits are n + bias."""
    shifted = fma(v, factor / LN2, ROUNDER + bias)
    return shifted - (ROUNDER + bias), bits(shifted)


def power_of_two(field: Node) -> Node:
    return from_bits(integer("shl", field, MANTISSA_BITS))


def scaled(mantissa: Node, field: Node, wide: bool) -> Node:
    """mantissa · 2^n, from a field with BIAS or, if `wide`, with WIDE_BIAS."""
    if not wide:
        return mantissa * power_of_two(field)
    half = integer("shr", field, 1)
    return mantissa * power_of_two(half) * power_of_two(integer("isub", field, half))


def _clamped(u: Node, low: float | None = None, high: float | None = None) -> Node:
    """u clamped to these bounds. A constant factor is applied last, so that it can be folded."""
    factor, v = peel_factor(u)
    raise_to, lower_to = (at_least, at_most) if factor > 0 else (at_most, at_least)
    v = v if low is None else raise_to(v, low / factor)
    return factor * (v if high is None else lower_to(v, high / factor))


def _exp(precision: Precision, u: Node, wide: bool, shift: int = 0, times: float = 1) -> Node:
    """exp(u) · 2^shift · times, for a u that is clamped so that the exponent cannot overflow."""
    factor, v = peel_factor(u)
    n, field = nearest_power(v, factor, (WIDE_BIAS if wide else BIAS) + shift)
    rest = precision.subtract_multiple(v, n, LN2 / factor)
    return scaled(precision.polynomial("exp", rest, factor, times), field, wide)


def _clamped_at_underflow(precision: Precision, u: Node) -> Node:
    """u, clamped to the point at which exp(u) underflows to 0."""
    return _clamped(u, low=-105 if precision.subnormals else -88)


def decay(precision: Precision, u: Node) -> Node:
    """exp of a u that is not positive."""
    return _exp(precision, _clamped_at_underflow(precision, u), precision.subnormals)


def exp(precision: Precision, u: Node) -> Node:
    if precision.subnormals:
        return _exp(precision, _clamped(u, -105, 89), wide=True)
    # The power is halved, because 2^128 overflows where the result does not.
    return _exp(precision, _clamped(u, -87.3, 89), wide=False, shift=-1, times=2)


def _expm1_parts(precision: Precision, u: Node, bias: int) -> tuple[Node, Node]:
    """expm1(r) and the power of two. Below -20 the result is -1."""
    u = at_least(u, -20)
    n, field = nearest_power(u, 1, bias)
    rest = precision.subtract_multiple(u, n, LN2)
    return precision.times_polynomial(rest, "expm1", rest), power_of_two(field)


def negative_expm1(precision: Precision, u: Node) -> Node:
    """expm1 of a u that is not positive."""
    small, power = _expm1_parts(precision, u, BIAS)
    return fma(power, small, power - 1)


def expm1(precision: Precision, u: Node) -> Node:
    # Halved, because 2^128 overflows where the result does not.
    small, half_power = _expm1_parts(precision, at_most(u, 88.8), BIAS - 1)
    half = fma(half_power, small, half_power - 0.5)
    return half + half


# At these bounds exp(-u) overflows and underflows, so σ(u) is exactly 0 and 1.
_LOWEST, _HIGHEST = -88.7, 88


def _exp_of_negated(precision: Precision, u: Node) -> Node:
    return _exp(precision, -_clamped(u, _LOWEST, _HIGHEST), wide=False)


def sigmoid(precision: Precision, u: Node) -> Node:
    return precision.reciprocal(1 + _exp_of_negated(precision, u))


def times_sigmoid(precision: Precision, u: Node) -> Node:
    """v · σ(u), for u = c · v."""
    return peel_factor(_clamped(u, low=_LOWEST))[1] * sigmoid(precision, u)


def bell(precision: Precision, u: Node) -> Node:
    """σ(u) · σ(-u), the derivative of σ."""
    rising = sigmoid(precision, u)
    return at_most(_exp_of_negated(precision, u), LARGEST) * rising * rising


def sigmoid_plus_slope(precision: Precision, u: Node, k: Node) -> Node:
    """σ(u) + k · bell(u), as σ · (σ + (1 + k) σ(-u)): the terms that cancel share σ's error."""
    rising = sigmoid(precision, u)
    falling = at_most(_exp_of_negated(precision, u), LARGEST) * rising
    if (multiple := multiple_of(k, u)) is None:
        return rising * fma(finite(1 + k), falling, rising)
    _, clamped = peel_factor(_clamped(u, _LOWEST, _HIGHEST))
    return rising * fma(fma(multiple, clamped, 1), falling, rising)


def tanh(precision: Precision, u: Node) -> Node:
    fall = negative_expm1(precision, -2 * abs(u))
    return with_sign_of(precision.quotient(fall, fall + 2), u)


def _half_exp(precision: Precision, u: Node) -> Node:
    return _exp(precision, _clamped(abs(u), high=90), wide=True, shift=-1)


def cosh(precision: Precision, u: Node) -> Node:
    half = _half_exp(precision, u)
    return half + 0.25 / half


def sinh(precision: Precision, u: Node) -> Node:
    half = _half_exp(precision, u)
    near = precision.times_polynomial(u, "sinh", u * u)
    return where(abs(u) < 1, near, with_sign_of(half - 0.25 / half, u))


def log1pexp(precision: Precision, u: Node) -> Node:
    small = decay(precision, -abs(u))
    return fma(small, precision.polynomial("log1p", small), at_least(u, 0))


# Here exp(u)² still fits in float32, and the derivative of tanh(softplus(u)) is negligible.
_MISH_LIMIT = 43


def _mish_parts(precision: Precision, u: Node) -> tuple[Node, Node]:
    """e = exp(u) and m = e (e + 2), with which tanh(softplus(u)) = m / (m + 2)."""
    clamped = _clamped(_clamped_at_underflow(precision, u), high=_MISH_LIMIT)
    growth = _exp(precision, clamped, precision.subnormals)
    return growth, growth * (growth + 2)


def mish_gate(precision: Precision, u: Node) -> Node:
    _, m = _mish_parts(precision, u)
    return precision.quotient(m, m + 2)


def times_mish_gate(precision: Precision, u: Node) -> Node:
    """v · mish_gate(u), for u = c · v."""
    return peel_factor(_clamped_at_underflow(precision, u))[1] * mish_gate(precision, u)


def mish_slope(precision: Precision, u: Node) -> Node:
    growth, m = _mish_parts(precision, u)
    inverse = precision.quotient(2, m + 2)
    return where(u > _MISH_LIMIT, 0, fma(growth, growth, growth) * inverse * inverse)
