"""A sum or a maximum along a row: gathered lane by lane, and then across the lanes."""

import functools
import math

from nonlin.kernels.cpu.builder import F32, Builder, Value, filled


def neutral(op: str, lanes: int) -> Value:
    return filled(F32, lanes, 0.0 if op == "row_sum" else -math.inf)


def include(
    builder: Builder, op: str, total: Value, term: Value, places: Value, valid: Value
) -> Value:
    """`total` with those lanes of `term` whose `places` are among the first `valid`."""
    lanes = term.type.count
    is_real = builder.icmp_signed("<", places, builder.spread(valid, lanes))
    return _combine(builder, op, total, builder.select(is_real, term, neutral(op, lanes)))


def finish(builder: Builder, op: str, totals: list[Value]) -> Value:
    """The result, as a vector of one."""
    total = functools.reduce(functools.partial(_combine, builder, op), totals)
    while (half := total.type.count // 2) > 0:
        halves = (builder.pick(range(start, start + half), total) for start in (0, half))
        total = _combine(builder, op, *halves)
    return total


def _combine(builder: Builder, op: str, total: Value, term: Value) -> Value:
    if op == "row_sum":
        return builder.fadd(total, term)
    return builder.select(builder.fcmp_ordered(">", term, total), term, total)
