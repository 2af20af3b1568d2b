"""How labels and measurements read."""

from nonlin.bench.suite import Labels
from nonlin.measure.memory import format_bytes
from nonlin.measure.timing import format_seconds


def describe(labels: Labels) -> str:
    """Labels in a line: "function gelu, size 2^16"."""
    return ", ".join(f"{name} {label_text(value)}" for name, value in labels.items())


def label_text(value: str | int) -> str:
    if isinstance(value, str):
        return value
    is_large_power_of_two = value >= 1024 and value.bit_count() == 1
    return f"2^{value.bit_length() - 1}" if is_large_power_of_two else f"{value:,}"


def quantity(value: float, unit: str) -> str:
    show = {"s": format_seconds, "B": format_bytes, "x": "{:.2f}x".format}[unit]
    return ("-" if value < 0 else "") + show(abs(value))
