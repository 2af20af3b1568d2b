"""The base of every report."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nonlin.display.figure import Figure
from nonlin.display.page import fragment, page
from nonlin.display.table import Table

if TYPE_CHECKING:
    from rich.console import RenderableType


def check_is_no_input(output: Path, inputs: Iterable[str | os.PathLike[str]]) -> None:
    """Raise if `output` is an input under any name or link, even one that does not exist yet."""
    for each in inputs:
        both_exist = os.path.exists(output) and os.path.exists(each)
        if output.samefile(each) if both_exist else output.resolve() == Path(each).resolve():
            raise ValueError(
                f"Writing {output} would overwrite the input {each}. Use another name."
            )


class Report(ABC):
    """A result that prints as tables, and converts to a dict, JSON or HTML.

    A subclass implements `to_dict` and `tables`, and optionally `figures` and the page's `title`.
    """

    title = "nonlin"
    tables_before_figures = 0
    # The report's input files, which `save` refuses to overwrite.
    input_files: Sequence[str | os.PathLike[str]] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # @dataclass generates a __repr__ unless the class itself defines one.
        cls.__repr__ = cls.__repr__  # type: ignore[method-assign]

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Everything in the report, as dicts, lists, strings and numbers."""

    @abstractmethod
    def tables(self) -> list[Table]:
        """The tables to print or render."""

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
        check_is_no_input(file, self.input_files)
        text = self.to_json() if file.suffix.lower() == ".json" else self.to_html()
        file.write_text(text, encoding="utf-8")

    def __repr__(self) -> str:
        return str(self.__rich__())

    def __rich__(self) -> "RenderableType":
        from nonlin.display.terminal import Stacked

        return Stacked(self.tables())

    def _repr_html_(self) -> str:
        return fragment(self.tables(), self.figures(), self.tables_before_figures)
