"""Python source, written line by line."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager


class Text:
    """A function body. Each value gets a new name, so that none is loop-carried by accident."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._depth = 1
        self._serials = itertools.count()

    def __str__(self) -> str:
        return "".join(self._lines)

    def add(self, *lines: str) -> None:
        self._lines += [f"{'    ' * self._depth}{line}\n" for line in lines]

    def new_name(self) -> str:
        return f"v{next(self._serials)}"

    def named(self, expression: str) -> str:
        name = self.new_name()
        self.add(f"{name} = {expression}")
        return name

    @contextmanager
    def under(self, heading: str) -> Iterator[None]:
        self.add(f"{heading}:")
        self._depth += 1
        yield
        self._depth -= 1
