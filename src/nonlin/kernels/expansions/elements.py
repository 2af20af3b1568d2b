"""What expansions are built from: fused multiply-adds, bits, bounds and polynomials."""

import math
import struct
from dataclasses import dataclass
from enum import IntEnum

from nonlin.formula.graph import Node, Operand, constant, is_nan, where
from nonlin.formula.rewrites import split_factor
from nonlin.kernels.expansions.coefficients import COEFFICIENTS

LN2 = math.log(2)
LARGEST = 3.4028234663852886e38
SIGN_BIT = 0x8000_0000
MANTISSA_BITS = 23
# Adding this rounds to an integer, and leaves that integer in the low bits of the sum.
ROUNDER = 1.5 * 2**MANTISSA_BITS


class Accuracy(IntEnum):
    SHORT = 0  # A relative error of 2^-13, for a 16-bit result.
    SINGLE = 1  # One or two ulp of float32.
    FINE = 2  # Only rounding errors, for the terms of a sum that may cancel.


@dataclass(frozen=True)
class Precision:
    """The accuracy that an expansion needs, and what the back end offers."""

    accuracy: Accuracy = Accuracy.SINGLE
    # Whether tails that are too small for a normal number still matter.
    subnormals: bool = False
    # Whether the result has 16 bits, so that a factor of the whole result may be SHORT.
    short_factors: bool = False
    # Whether the back end has a quick `rough_div`, which is within 2 ulp and flushes subnormals.
    has_rough_div: bool = False

    @property
    def short(self) -> bool:
        return self.accuracy == Accuracy.SHORT

    def _terms(self, name: str, scale: float) -> list[float]:
        terms = COEFFICIENTS[name][: self.accuracy + 1][-1]
        return [term * scale**power for power, term in enumerate(terms)]

    def polynomial(self, name: str, x: Node, scale: float = 1, factor: float = 1) -> Node:
        """factor · P(scale · x), for the fitted polynomial P."""
        return _horner([factor * term for term in self._terms(name, scale)], x)

    def times_polynomial(self, factor: Node, name: str, x: Node, scale: float = 1) -> Node:
        """factor · P(scale · x) for a P that starts with 1. Adding that last saves a rounding."""
        return fma(factor * x, _horner(self._terms(name, scale)[1:], x), factor)

    def quotient(self, a: Operand, b: Node) -> Node:
        """a / b, for a finite a and a normal b. Beyond a b of 2^126 it may be zero."""
        if not self.has_rough_div or self.subnormals:
            return a / b
        rough = Node("rough_div", a, b)
        return rough if self.short else rough + Node("rough_div", fma(-b, rough, a), b)

    def reciprocal(self, b: Node) -> Node:
        """The quotient 1 / b, for a b that may be infinite."""
        is_corrected = self.has_rough_div and not (self.subnormals or self.short)
        return self.quotient(1, at_most(b, LARGEST) if is_corrected else b)

    def subtract_multiple(self, x: Node, count: Node, step: float) -> Node:
        """x - count · step, to more digits of `step` than one float32 holds."""
        high, low = split(step)
        rest = fma(count, -high, x)
        return rest if self.short else fma(count, -low, rest)


def _horner(terms: list[float], x: Node) -> Node:
    total = constant(terms[-1])
    for term in reversed(terms[:-1]):
        total = fma(total, x, term)
    return total


def single(number: float) -> float:
    """The nearest float32."""
    if abs(number) >= 2.0**128 - 2.0**103:
        return math.copysign(math.inf, number)
    return struct.unpack("f", struct.pack("f", number))[0]


def split(number: float) -> tuple[float, float]:
    """The nearest float32, and the remainder."""
    return single(number), number - single(number)


def peel_factor(u: Node) -> tuple[float, Node]:
    """c and v with u = c · v. Folded into coefficients, c costs no operation and no rounding."""
    factor, rest = split_factor(u)
    if rest.op == "div" and rest.args[1].number:
        factor, rest = factor / rest.args[1].value, rest.args[0]
    if rest is u:
        return 1, u
    inner, rest = peel_factor(rest)
    return (factor * inner, rest) if 2**-6 <= abs(factor * inner) <= 2**6 else (1, u)


def multiple_of(k: Node, u: Node) -> float | None:
    """The number m with k = m · v, if there is one, for u = c · v."""
    (factor, rest), (_, v) = peel_factor(k), peel_factor(u)
    is_swapped = rest.op == v.op == "mul" and rest.args == v.args[::-1]
    return factor if rest is v or is_swapped else None


def fma(a: Operand, b: Operand, c: Operand) -> Node:
    return Node("fma", a, b, c)


def at_least(u: Node, low: Operand) -> Node:
    """NaN in u passes through. On x86 this is one instruction."""
    return where(u < low, low, u)


def at_most(u: Node, high: Operand) -> Node:
    return where(u > high, high, u)


def finite(u: Node) -> Node:
    """u clamped to the finite range, so that its product with 0 is 0 and not NaN."""
    return at_most(at_least(u, -LARGEST), LARGEST)


def larger(a: Node, b: Node) -> Node:
    """NaN on either side passes through."""
    return at_least(a, b) if _is_number(b) else where(is_nan(b), b, at_least(a, b))


def smaller(a: Node, b: Node) -> Node:
    return at_most(a, b) if _is_number(b) else where(is_nan(b), b, at_most(a, b))


def _is_number(node: Node) -> bool:
    number = (node.args[0] if node.op == "narrow" else node).number
    return number is not None and not math.isnan(number)


def integer(op: str, *operands: Node | int) -> Node:
    """An operation on 32-bit integers: iadd, isub, imul, iand, ior, ixor, shl, shr, sar or ilt."""
    signed = [
        each if isinstance(each, Node) else Node("integer", value=(each + 2**31) % 2**32 - 2**31)
        for each in operands
    ]
    return Node(op, *signed)


def bits(u: Node) -> Node:
    return Node("bits", u)


def from_bits(pattern: Node) -> Node:
    return Node("from_bits", pattern)


def sign(u: Node) -> Node:
    """By the bits, which tell a subnormal number from zero even while the processor does not."""
    is_signed = integer("ilt", 0, bits(abs(u))) & u.equals(u)
    return where(is_signed, with_sign_of(constant(1), u), 0)


def with_sign_of(magnitude: Node, u: Node) -> Node:
    return from_bits(integer("ior", bits(abs(magnitude)), integer("iand", bits(u), SIGN_BIT)))
