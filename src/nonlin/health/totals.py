"""Named running sums."""

from collections.abc import Mapping
from typing import Any


class Totals(dict[str, Any]):
    """Sums of numbers or arrays. A name that has not been added to reads as 0."""

    def __missing__(self, name: str) -> int:
        return 0

    def add(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            self[name] = self[name] + value
