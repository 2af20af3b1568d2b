"""The base of every report."""

import json
import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nonlin.display.figure import Figure
from nonlin.display.page import fragment, page
from nonlin.display.table import Table

if TYPE_CHECKING:
    from rich.console import RenderableType


class Report(ABC):
    """A result that prints as tables, and converts to a dict, JSON or HTML.

    A subclass gives `to_dict` and `tables`, and may give `figures` and a `title` for its page.
    """

    title = "nonlin"
    tables_before_figures = 0

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # @dataclass writes a __repr__ unless the class has one of its very own.
        cls.__repr__ = cls.__repr__  # type: ignore[method-assign]

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Everything in the report, as dicts, lists, strings and numbers."""

    @abstractmethod
    def tables(self) -> list[Table]:
        """What a person reads."""

    def figures(self) -> list[Figure]:
        """Plots for the HTML page and for notebooks, after `tables_before_figures` tables."""
        return []

    def to_json(self) -> str:
        """`to_dict()` as strict JSON, where null stands for NaN and the infinities."""
        finite = json.loads(json.dumps(self.to_dict()), parse_constant=lambda _: None)
        return json.dumps(finite, indent=2)

    def to_html(self) -> str:
        """One self-contained page."""
        return page(self.title, self.tables(), self.figures(), self.tables_before_figures)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the HTML page, or JSON if the name ends in `.json`."""
        file = Path(path)
        text = self.to_json() if file.suffix.lower() == ".json" else self.to_html()
        file.write_text(text, encoding="utf-8")

    def __repr__(self) -> str:
        from nonlin.display.terminal import plain_text

        return plain_text(self.tables())

    def __rich__(self) -> "RenderableType":
        from nonlin.display.terminal import renderable

        return renderable(self.tables())

    def _repr_html_(self) -> str:
        return fragment(self.tables(), self.figures(), self.tables_before_figures)
