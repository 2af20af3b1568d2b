"""A sum or a maximum along a row: accumulated in each lane, and then reduced across lanes."""

import math

from nonlin.kernels.cpu.builder import F32, Builder, Value, filled


def neutral(op: str, lanes: int) -> Value:
    return filled(F32, lanes, 0.0 if op == "row_sum" else -math.inf)


def combine(builder: Builder, op: str, total: Value, term: Value) -> Value:
    if op == "row_sum":
        return builder.fadd(total, term, flags=["contract"])
    return builder.select(builder.fcmp_ordered(">", term, total), term, total)


def within(
    builder: Builder, op: str, total: Value, places: Value, low: Value, high: Value
) -> Value:
    """`total` in the lanes whose `places` are from `low` up to `high`, and neutral elsewhere."""
    lanes = total.type.count
    is_early, is_real = (
        builder.icmp_signed("<", places, builder.splat(end, lanes)) for end in (low, high)
    )
    return builder.select(builder.xor(is_early, is_real), total, neutral(op, lanes))


def finish(builder: Builder, op: str, total: Value) -> Value:
    """Reduce across the lanes, to a vector of one element."""
    while (half := total.type.count // 2) > 0:
        halves = (builder.shuffle(range(start, start + half), total) for start in (0, half))
        total = combine(builder, op, *halves)
    return total
