"""sin, cos and atan."""

import math

from nonlin.formula.graph import Node, where
from nonlin.kernels.expansions.elements import (
    ROUNDER,
    Precision,
    bits,
    fma,
    from_bits,
    integer,
    single,
    split,
    with_sign_of,
)

# Up to here three float32 terms of π keep the remainder accurate beside every zero.
_LARGEST_REDUCED = 2.0**17
_PI_HIGH, _PI_LOW = split(math.pi)
# sin(math.pi) is π - math.pi, the rounding error of that double.
_PI_TERMS = (_PI_HIGH, single(_PI_LOW), _PI_LOW - single(_PI_LOW) + math.sin(math.pi))


def _sine_after(precision: Precision, u: Node, turns: Node, parity: Node) -> Node:
    """sin(u - turns · π), negated where the integer `parity` is odd."""
    rest = u
    for term in _PI_TERMS:
        rest = fma(turns, -term, rest)
    sine = precision.times_polynomial(rest, "sin", rest * rest)
    return from_bits(integer("ixor", bits(sine), integer("shl", parity, 31)))


def _from_library_if_huge(name: str, u: Node, usual: Node) -> Node:
    return Node("library_where", abs(u) > _LARGEST_REDUCED, u, usual, value=name)


def sin(precision: Precision, u: Node) -> Node:
    shifted = fma(u, 1 / math.pi, ROUNDER)
    sine = _sine_after(precision, u, shifted - ROUNDER, bits(shifted))
    return _from_library_if_huge("sin", u, sine)


def cos(precision: Precision, u: Node) -> Node:
    shifted = fma(u, 1 / math.pi, 0.5) + ROUNDER
    cosine = _sine_after(precision, u, (shifted - ROUNDER) - 0.5, bits(shifted))
    return _from_library_if_huge("cos", u, cosine)


def atan(precision: Precision, u: Node) -> Node:
    magnitude = abs(u)
    z = where(magnitude > 1, 1 / magnitude, magnitude)
    angle = precision.times_polynomial(z, "atan", z * z)
    return with_sign_of(where(magnitude > 1, math.pi / 2 - angle, angle), u)
