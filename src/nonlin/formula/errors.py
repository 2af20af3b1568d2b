"""What is raised for a formula that nonlin cannot take."""

import difflib
from collections.abc import Iterable


class FormulaError(ValueError):
    """A function or a text is not a pointwise formula. The message says what to change."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to `name`, or nothing if none is near."""
    nearest = difflib.get_close_matches(name[:60].lower(), list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
