"""What `nonlin show` prints and saves."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from nonlin.activations.activation import Activation
from nonlin.activations.registry import GATES, names
from nonlin.atlas import plots
from nonlin.atlas.entry import METHOD, Entry
from nonlin.atlas.subject import find_all
from nonlin.display import Report, Table
from nonlin.display.page import fragment, page
from nonlin.display.sliders import ASSETS

if TYPE_CHECKING:
    from rich.console import RenderableType

SPAN = 4.0


class Atlas(Report):
    """Facts and plots for each activation. `values` set parameters, and plots cover ±`span`."""

    title = "Activation functions"

    def __init__(
        self,
        activations: Iterable[str | Activation],
        values: Mapping[str, float] | None = None,
        span: float = SPAN,
    ) -> None:
        _check_span(span)
        self.span = span
        self.subjects = find_all(list(activations), values or {})
        self.entries = list(map(Entry.of, self.subjects))

    def to_dict(self) -> dict[str, Any]:
        return {"activations": list(map(asdict, self.entries)), "method": METHOD}

    def tables(self) -> list[Table]:
        return [Table(each.name, ["", ""], list(each.in_words().items())) for each in self.entries]

    def to_html(self) -> str:
        method = (
            f"{METHOD} Sliders move the curves, not the tables, for the first "
            f"{plots.MOST_SLIDERS} parameters."
        )
        parts = [
            fragment([table]) + plots.in_page(subject, self.span)
            for table, subject in zip(self.tables(), self.subjects, strict=True)
        ]
        parts += [fragment([Table("Method", [], [], [method])]), ASSETS, "</body>"]
        return page(self.title, []).replace("</body>", "\n".join(parts))

    def __repr__(self) -> str:
        from nonlin.display.terminal import plain_text

        parts = [part for table, plot in self._sections() for part in (plain_text([table]), plot)]
        return "\n\n".join([*parts, METHOD])

    def __rich__(self) -> "RenderableType":
        from rich.console import Group
        from rich.text import Text

        from nonlin.display.terminal import renderable

        parts = [
            Group(renderable([table]), Text(f"\n{plot}\n", no_wrap=True, overflow="crop"))
            for table, plot in self._sections()
        ]
        return Group(*parts, Text(METHOD, style="dim"))

    def _sections(self) -> Iterable[tuple[Table, str]]:
        drawn = [plots.in_terminal(subject, self.span) for subject in self.subjects]
        return zip(self.tables(), drawn, strict=True)


class Catalogue(Report):
    """A line for each built-in activation. Its page is the whole atlas."""

    def __init__(self, span: float = SPAN) -> None:
        _check_span(span)
        self.span = span
        self.subjects = find_all([*names(), *sorted(GATES)], {})

    def to_dict(self) -> dict[str, Any]:
        listed = [
            {"name": s.name, "summary": s.summary, "aliases": list(s.function.aliases)}
            for s in self.subjects
        ]
        return {"activations": listed}

    def tables(self) -> list[Table]:
        rows = [(subject.name, subject.summary) for subject in self.subjects]
        return [Table("The catalogue", ["name", "about"], rows, ["`nonlin show NAME` tells more."])]

    def to_html(self) -> str:
        return Atlas([subject.name for subject in self.subjects], span=self.span).to_html()


def _check_span(span: float) -> None:
    if not 1e-12 <= span <= 1e12:
        raise ValueError(f"span must be from 1e-12 to 1e12, but got {span}.")
