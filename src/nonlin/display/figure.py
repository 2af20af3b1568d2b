"""A plot in a report. It is drawn only when the report is rendered as HTML."""

import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import matplotlib.figure

_STYLE: dict[Any, Any] = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "grid.alpha": 0.3,
    "legend.frameon": False,
    # Keep text as text, so that it can be searched. A "$" in a layer's name must not start
    # mathtext.
    "svg.fonttype": "none",
    "text.parse_math": False,
}
# matplotlib escapes markup, but lets these through, and XML forbids them.
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f]")


@dataclass(frozen=True)
class Figure:
    """A titled plot. `draw` gets an empty matplotlib figure, of `size` inches, to fill.

    Since text is never parsed as mathtext, a logarithmic axis needs a plain formatter, such as
    `axes.xaxis.set_major_formatter("{x:g}")`, and the same or none for its minor ticks.
    """

    title: str
    draw: Callable[["matplotlib.figure.Figure"], object]
    caption: str = ""
    size: tuple[float, float] = (8, 4)

    def svg(self) -> str:
        """One `<svg>` element, which is deterministic. It does not touch pyplot's state."""
        try:
            import matplotlib.figure
        except ImportError as error:
            raise ImportError('Plots need matplotlib: pip install ".[plots]"') from error

        buffer = io.StringIO()
        with matplotlib.rc_context({**_STYLE, "svg.hashsalt": ascii(self.title)}):
            figure = matplotlib.figure.Figure(figsize=self.size, layout="constrained")
            self.draw(figure)
            no_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
            figure.savefig(buffer, format="svg", metadata=no_metadata)
        text = buffer.getvalue()
        return _CONTROL_CHARACTERS.sub("", text[text.index("<svg") :])
