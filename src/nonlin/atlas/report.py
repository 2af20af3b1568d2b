"""What `nonlin show` prints and saves."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from nonlin.activations.registry import GATES, names
from nonlin.atlas import plots
from nonlin.atlas.facts import METHOD, Facts
from nonlin.atlas.subject import Shown, find_all
from nonlin.display import Figure, Report, Table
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
        activations: Iterable[Shown],
        values: Mapping[str, float] | None = None,
        span: float = SPAN,
    ) -> None:
        _check_span(span)
        self.span = span
        self.subjects = find_all(list(activations), values or {})
        self.entries = list(map(Facts.of, self.subjects))

    def to_dict(self) -> dict[str, Any]:
        return {"activations": list(map(asdict, self.entries)), "method": METHOD}

    def tables(self) -> list[Table]:
        return [Table(each.name, ["", ""], list(each.in_words().items())) for each in self.entries]

    def figures(self) -> list[Figure]:
        groups = itertools.batched(self.subjects, plots.MAX_CURVES)
        return [plots.in_figure(group, self.span) for group in groups]

    def to_html(self) -> str:
        method = (
            f"{METHOD} Sliders move the curves, not the tables, for the first "
            f"{plots.MAX_SLIDERS} parameters."
        )
        parts = [
            fragment([table]) + plots.in_page(subject, self.span)
            for table, subject in zip(self.tables(), self.subjects, strict=True)
        ]
        parts += [fragment([Table("Method", [], [], [method])]), ASSETS, "</body>"]
        together = self.figures() if 1 < len(self.subjects) <= plots.MAX_CURVES else []
        return page(self.title, [], together).replace("</body>", "\n".join(parts))

    def __rich__(self) -> "RenderableType":
        from nonlin.display.terminal import Stacked

        parts: list[Table | str] = []
        tables = self.tables()
        for start in range(0, len(self.subjects), plots.MAX_CURVES):
            some = slice(start, start + plots.MAX_CURVES)
            parts += [plots.in_terminal(self.subjects[some], self.span), *tables[some]]
        return Stacked([*parts, Table("", [], [], [METHOD])])


class Catalogue(Report):
    """A line for each built-in activation. Its HTML page is the `Atlas` of all of them."""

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
        return [
            Table("The catalogue", ["name", "about"], rows, ["`nonlin show NAME` has details."])
        ]

    def to_html(self) -> str:
        return Atlas([subject.name for subject in self.subjects], span=self.span).to_html()


def show(*activations: Shown, span: float = SPAN, **values: float) -> Atlas | Catalogue:
    """Describe activations, and draw them on one pair of axes. Without any, list the catalogue.

    A notebook draws the result, `print` draws it in a terminal, and `.save` writes its page.

    Args:
        *activations: Names, formula text, pointwise functions, modules or activations.
        span: Plot from -span to span.
        **values: Parameters. Each goes to every activation that has one of its name.
    """
    given = [
        e for each in activations for e in (each if isinstance(each, list | tuple) else [each])
    ]
    return Atlas(given, values, span) if given or values else Catalogue(span)


def _check_span(span: float) -> None:
    if not 1e-12 <= span <= 1e12:
        raise ValueError(f"span must be from 1e-12 to 1e12, but got {span}.")
