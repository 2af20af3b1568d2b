"""The error for a formula that nonlin does not support."""

import difflib
from collections.abc import Iterable


class FormulaError(ValueError):
    """A function or a text is not a pointwise formula. The message says what to change."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """A "Did you mean" hint with the known name closest to `name`, or "" if none is close."""
    nearest = difflib.get_close_matches(name[:60].lower(), list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
