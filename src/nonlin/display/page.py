"""Figures and tables as HTML: a fragment for notebooks, or one page that needs no other file."""

from collections.abc import Sequence
from html import escape

from nonlin.display.figure import Figure
from nonlin.display.table import Table

_STYLE = """
:root { color-scheme: light dark; }
body { font: 15px/1.5 system-ui, sans-serif; margin: 2rem auto; max-width: 72rem; padding: 0 1rem; }
h2 { font-size: 1.15rem; margin: 2rem 0 0.5rem; }
section { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 0.25rem 0.75rem; vertical-align: top; white-space: pre-line; }
th { border-bottom: 1px solid #888; }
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
        # The rest of the page may have taken long to measure, so it is still written.
        return _section(figure.title, [], [str(error)])


def _table(table: Table) -> str:
    return _section(table.title, [_grid(table)] if table.rows else [], table.notes)


def _section(title: str, body: Sequence[str], notes: Sequence[str]) -> str:
    lines = [f"<h2>{escape(title)}</h2>", *body, *(f"<p>{escape(note)}</p>" for note in notes)]
    return "\n".join(["<section>", *lines, "</section>"])


def _grid(table: Table) -> str:
    sides = ["right" if numeric else "left" for numeric in table.numeric_columns()]
    head = f"<thead>{_row('th', table.columns, sides)}</thead>" if any(table.columns) else ""
    body = "\n".join(_row("td", row, sides) for row in table.text_rows())
    return f"<table>{head}\n<tbody>\n{body}\n</tbody></table>"


def _row(tag: str, texts: Sequence[str], sides: Sequence[str]) -> str:
    cells = (
        f'<{tag} style="text-align: {side}">{escape(text)}</{tag}>'
        for text, side in zip(texts, sides, strict=True)
    )
    return f"<tr>{''.join(cells)}</tr>"
