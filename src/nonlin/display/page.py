"""Figures and tables as HTML: a fragment for notebooks, or a self-contained page."""

from collections.abc import Sequence
from html import escape

from nonlin.display.figure import Figure
from nonlin.display.layout import Panel, longest_piece, panels, pieces
from nonlin.display.table import Table

# The characters of a table that fit across a window of 1,100 pixels.
_WIDTH = 112
# The minimum width, in characters, of a column whose cells may break anywhere.
_NARROWEST = 18
_STYLE = """
:root { color-scheme: light dark; }
body { font: 15px/1.5 system-ui, sans-serif; margin: 2rem auto; max-width: 72rem; padding: 0 1rem; }
h2 { font-size: 1.15rem; margin: 2rem 0 0.5rem; }
section { overflow-x: auto; }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums; }
table + table { margin-top: 1rem; }
th, td { padding: 0.25rem 0.5rem; vertical-align: top; white-space: pre-line; }
th { border-bottom: 1px solid #888; vertical-align: bottom; }
h1, h2, p { overflow-wrap: anywhere; }
tbody tr:nth-child(even) { background: #8881; }
svg { height: auto; max-width: 100%; }
p { margin: 0.5rem 0 0; opacity: 0.75; }
"""


def fragment(tables: Sequence[Table], figures: Sequence[Figure] = (), lead: int = 0) -> str:
    """The first `lead` tables, then the figures, then the other tables."""
    grids = list(map(_table, tables))
    return "\n".join([*grids[:lead], *map(_figure, figures), *grids[lead:]])


def page(title: str, tables: Sequence[Table], figures: Sequence[Figure] = (), lead: int = 0) -> str:
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(title)}</title>
<style>{_STYLE}</style>
</head>
<body>
<h1>{escape(title)}</h1>
{fragment(tables, figures, lead)}
</body>
</html>
"""


def _figure(figure: Figure) -> str:
    try:
        return _section(figure.title, [figure.svg()], [figure.caption] if figure.caption else [])
    except ImportError as error:
        # The results may have taken long to compute, so the rest of the page is still written.
        return _section(figure.title, [], [str(error)])


def _table(table: Table) -> str:
    return _section(
        table.title, [*map(_grid, panels(table, _WIDTH, narrowest=_NARROWEST))], table.notes
    )


def _section(title: str, body: Sequence[str], notes: Sequence[str]) -> str:
    lines = [f"<h2>{escape(title)}</h2>", *body, *(f"<p>{escape(note)}</p>" for note in notes)]
    return "\n".join(["<section>", *lines, "</section>"])


def _grid(panel: Panel) -> str:
    sides = ["right" if numeric else "left" for numeric in panel.numeric]

    def row(tag: str, texts: Sequence[str]) -> str:
        return f"<tr>{''.join(_cell(tag, *each) for each in zip(texts, sides, strict=True))}</tr>"

    head = f"<thead>{row('th', panel.headings)}</thead>" if any(panel.headings) else ""
    body = "\n".join(row("td", texts) for texts in panel.rows)
    return f"<table>{head}\n<tbody>\n{body}\n</tbody></table>"


def _cell(tag: str, text: str, side: str) -> str:
    style = f"text-align: {side}"
    if longest_piece(text) > _WIDTH // 4:  # Let it break, or it would push columns out of view.
        style += f"; min-width: {_NARROWEST}ch; overflow-wrap: anywhere"
    elif len(pieces(text)) == 1 and "\n" not in text:
        style += "; white-space: nowrap"
    return f'<{tag} style="{style}">{escape(text)}</{tag}>'
